// RUN: fuser-opt %s --split-input-file -p propagate-layouts,segment,form-kernels | filecheck %s

// Only a tap that can leave the operand is clamped.
// CHECK-LABEL: sched.kernel
// CHECK-DAG:     sched.load %x at max(2*i - 1, 0) : f32
// CHECK-DAG:     sched.load %x at 2*i + 1 : f32
fusion.func @taps(%x: f32[64]) -> (f32[32]) {
  %a = fusion.window %x dim 0 start -1 steps [2] divisor 1 : f32[32]
  %b = fusion.window %x dim 0 start 1 steps [2] divisor 1 : f32[32]
  %sum = fusion.add %a, %b : f32[32]
  fusion.return %sum
}

// -----
// CHECK-LABEL: sched.kernel
// CHECK-SAME:    over [i = 31, r = 4]
// CHECK-NEXT:    sched.load %x at 2*i + r : f32
fusion.func @reduced(%x: f32[64]) -> (f32[31]) {
  %windows = fusion.window %x dim 0 start 0 steps [2, 1] divisor 1 : f32[31, 4]
  %top = fusion.max %windows dims [1] : f32[31]
  fusion.return %top
}

// -----
// A split of the axis by 2 would remove the division, and leave no room for a vector.
// CHECK-LABEL: sched.kernel
// CHECK-SAME:    over [i = 128]
// CHECK-NEXT:    sched.load %x at i/2 : f32
fusion.func @enlarged(%x: f32[64]) -> (f32[128]) {
  %y = fusion.window %x dim 0 start 0 steps [1] divisor 2 : f32[128]
  fusion.return %y
}
