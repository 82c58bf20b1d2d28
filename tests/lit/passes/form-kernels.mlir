// RUN: fuser-opt %s --split-input-file -p propagate-layouts,segment,form-kernels | filecheck %s

// Axes that every access walks together become one.
// CHECK-LABEL: @coalesced
// CHECK-NEXT:    fusion.alloc
// CHECK-NEXT:    sched.launch @segment0
// CHECK:       sched.kernel @segment0({{.*}}) over [i = 192] {
// CHECK-NEXT:    sched.load %x at i : f32
fusion.func @coalesced(%x: f32[4, 6, 8]) -> (f32[4, 6, 8]) {
  %y = fusion.exp %x : f32[4, 6, 8]
  fusion.return %y
}

// -----
// Views leave no ops, only addresses. A broadcast keeps the axes apart.
// CHECK-LABEL: @views
// CHECK:       sched.kernel {{.*}} over [r = 8, i = 6] {
// CHECK-NEXT:    sched.load %x at i + 6*r : f32
// CHECK-NEXT:    sched.load %w at r : f32
// CHECK-NEXT:    fusion.mul
// CHECK-NEXT:    sched.reduce sum %{{.*}} over [r] : f32
// CHECK-NEXT:    sched.store %{{.*}} at i
fusion.func @views(%x: f32[48], %w: f32[8]) -> (f32[6]) {
  %matrix = fusion.reshape %x : f32[8, 6]
  %turned = fusion.permute %matrix dims [1, 0] : f32[6, 8]
  %ws = fusion.broadcast %w dims [1] : f32[expanded 6, 8]
  %products = fusion.mul %turned, %ws : f32[6, 8]
  %y = fusion.sum %products dims [1] : f32[6]
  fusion.return %y
}

// -----
// CHECK-LABEL: @padded
// CHECK:         sched.load %x at i - 2 mask [i >= 2, i <= 9] : f32
fusion.func @padded(%x: f32[8]) -> (f32[13]) {
  %one = fusion.constant 1.0 : f32
  %y = fusion.pad %x, %one low [2] : f32[13]
  fusion.return %y
}

// -----
// CHECK-LABEL: @huge
// CHECK:       sched.kernel {{.*}} index_bits 64 {
fusion.func @huge(%x: f16[65536, 65536]) -> (f16[65536, 65536]) {
  %y = fusion.abs %x : f16[65536, 65536]
  fusion.return %y
}

// -----
// No address names this subscript, so the value is made to depend on it and it stays checked.
// CHECK-LABEL: @one_row
// CHECK:         sched.subscript {{.*}} below 1
// CHECK:         sched.index g
// CHECK:         %[[CHECKED:.*]] = fusion.where
// CHECK-NEXT:    sched.store %[[CHECKED]]
fusion.func @one_row(%x: f32[1], %index: i64[8]) -> (f32[8]) {
  %y = fusion.gather %x, %index dim 0 : f32[8]
  fusion.return %y
}
