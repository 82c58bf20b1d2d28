// RUN: fuser-opt %s --split-input-file -p form-kernels | filecheck %s

// The other half of each head is a partner in the same product, and the heads share one axis.
// CHECK-LABEL: sched.kernel @turned({{.*}}) over [i = 512, j = 256]
// CHECK:         %[[P:.*]] = sched.contract
// CHECK-NOT:     sched.contract
// CHECK:         sched.partner %[[P]] along j within 64 at (j + 32) mod 64 : f32
// CHECK-NOT:     sched.contract
fusion.func @main(%x: bf16[512, 128], %w: bf16[128, 256]) -> (f32[512, 4, 64]) {
  %y = fusion.call @turned %x, %w : f32[512, 4, 64]
  fusion.return %y
}
fusion.func @turned(%x: bf16[512, 128], %w: bf16[128, 256]) -> (f32[512, 4, 64]) {
  %p = fusion.contract %x, %w : f32[512, 256]
  %heads = fusion.reshape %p : f32[512, 4, 64]
  %low = fusion.slice %heads start [0, 0, 0] step [1, 1, 1] : f32[512, 4, 32]
  %high = fusion.slice %heads start [0, 0, 32] step [1, 1, 1] : f32[512, 4, 32]
  %swapped = fusion.cat %high, %low dim 2 : f32[512, 4, 64]
  %y = fusion.add %heads, %swapped : f32[512, 4, 64]
  fusion.return %y
}

// -----
// The group of a row chooses the matrix.
// CHECK-LABEL: sched.kernel @by_rows
// CHECK-NEXT:    sched.group %ends at group named group count 8 along i
// CHECK-NEXT:    sched.load %x at 128*i + s : bf16
// CHECK-NEXT:    sched.load %w at 32768*group + j + 256*s mask [group <= 7] : bf16
fusion.func @main(%x: bf16[512, 128], %w: bf16[8, 128, 256], %ends: i32[8]) -> (f32[512, 256]) {
  %y = fusion.call @by_rows %x, %w, %ends : f32[512, 256]
  fusion.return %y
}
fusion.func @by_rows(%x: bf16[512, 128], %w: bf16[8, 128, 256], %ends: i32[8]) -> (f32[512, 256]) {
  %y = fusion.contract %x, %w, %ends : f32[512, 256]
  fusion.return %y
}

// -----
// Each matrix of the result sums the terms of one group.
// CHECK-LABEL: sched.kernel @by_terms({{.*}}) over [i = 8, j = 128, k = 256]
// CHECK-NEXT:    sched.group %ends at group named group count 8 along s
// CHECK-NEXT:    sched.load %a at 512*j + s mask [group == i] : bf16
fusion.func @main(%a: bf16[128, 512], %b: bf16[512, 256], %ends: i32[8]) -> (f32[8, 128, 256]) {
  %y = fusion.call @by_terms %a, %b, %ends : f32[8, 128, 256]
  fusion.return %y
}
fusion.func @by_terms(%a: bf16[128, 512], %b: bf16[512, 256], %ends: i32[8]) -> (f32[8, 128, 256]) {
  %y = fusion.contract %a, %b, %ends : f32[8, 128, 256]
  fusion.return %y
}
