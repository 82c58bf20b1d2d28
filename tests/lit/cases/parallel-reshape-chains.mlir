// Two branches reshape one input in the same way. They make one kernel, whose addresses are plain.
// RUN: fuser-opt %s --split-input-file \
// RUN:   -p concretize,fusion-canonicalize,fold-views,mark-aliases,propagate-layouts,segment,form-kernels \
// RUN:   | filecheck %s

// CHECK-LABEL: @one_branch_is_a_view
// CHECK-DAG:     fusion.alias %x : f32[3, 16, 5]
// CHECK-DAG:     sched.launch
// CHECK-NOT:     sched.launch
// CHECK:       sched.kernel {{.*}} over [i = 240] {
// CHECK-NEXT:    sched.load %x at i : f32
// CHECK-NEXT:    fusion.mul
// CHECK-NEXT:    sched.store %{{.*}} at i{{$}}
// CHECK-NEXT:  }
fusion.hint [m = 12, n = 20]
fusion.func @one_branch_is_a_view(%x: f32[m, n]) -> (f32[3, 16, 5], f32[3, 16, 5]) {
  %wide = fusion.cast %x : f32[m, n]
  %a = fusion.reshape %wide : f32[3, 4, 4, 5]
  %left = fusion.reshape %a : f32[3, 16, 5]
  %b = fusion.reshape %wide : f32[3, 4, 4, 5]
  %right = fusion.reshape %b : f32[3, 16, 5]
  %square = fusion.mul %right, %right : f32[3, 16, 5]
  fusion.return %left, %square
}

// -----
// CHECK-LABEL: @both_branches_compute
// CHECK:         sched.launch
// CHECK-NOT:     sched.launch
// CHECK:       sched.kernel {{.*}} over [i = 240] {
// CHECK-NEXT:    sched.load %x at i : bf16
// CHECK-NOT:     sched.load
// CHECK:         sched.store %{{.*}} at i{{$}}
// CHECK:         sched.store %{{.*}} at i{{$}}
fusion.hint [m = 12, n = 20]
fusion.func @both_branches_compute(%x: bf16[m, n]) -> (f32[3, 16, 5], f32[3, 16, 5]) {
  %wide = fusion.cast %x : f32[m, n]
  %a = fusion.reshape %wide : f32[3, 4, 4, 5]
  %left = fusion.reshape %a : f32[3, 16, 5]
  %b = fusion.reshape %wide : f32[3, 4, 4, 5]
  %right = fusion.reshape %b : f32[3, 16, 5]
  %square = fusion.mul %right, %right : f32[3, 16, 5]
  fusion.return %left, %square
}
