// RUN: fuser-opt %s --split-input-file -p fusion-cse | filecheck %s

// CHECK-LABEL: @chains
// CHECK-NEXT:    %a = fusion.exp %x
// CHECK-NEXT:    %s = fusion.sum %a
// CHECK-NEXT:    fusion.add %s, %s
fusion.func @chains(%x: f32[n]) -> (f32) {
  %a = fusion.exp %x : f32[n]
  %b = fusion.exp %x : f32[n]
  %s = fusion.sum %a dims [0] : f32
  %t = fusion.sum %b dims [0] : f32
  %y = fusion.add %s, %t : f32
  fusion.return %y
}

// -----
// They differ in the result type, in a clause and in the sign of zero.
// CHECK-LABEL: @lookalikes
// CHECK:         fusion.return %a, %b, %c, %d, %e, %f
fusion.func @lookalikes(%x: f32[n, n]) -> (f16[n, n], bf16[n, n], f32[n], f32[n], f32, f32) {
  %a = fusion.cast %x : f16[n, n]
  %b = fusion.cast %x : bf16[n, n]
  %c = fusion.sum %x dims [0] : f32[n]
  %d = fusion.sum %x dims [1] : f32[n]
  %e = fusion.constant 0.0 : f32
  %f = fusion.constant -0.0 : f32
  fusion.return %a, %b, %c, %d, %e, %f
}
