// RUN: fuser-opt %s --split-input-file -p move-split-cat | filecheck %s

// CHECK-LABEL: @through_alike_ops
// CHECK-NEXT:    %[[E:.*]] = fusion.exp %x : f32[m, 12]
// CHECK-NEXT:    %[[R:.*]] = fusion.reshape %[[E]] : f32[m, 6, 2]
// CHECK-NEXT:    %[[P:.*]] = fusion.permute %[[R]] dims [1, 0, 2] : f32[6, m, 2]
// CHECK-NEXT:    fusion.copy %[[P]]
// CHECK-NEXT:    fusion.return
fusion.func @through_alike_ops(%x: f32[m, 12]) -> (f32[6, m, 2]) {
  %a0 = fusion.slice %x start [0, 0] step [1, 1] : f32[m, 4]
  %a1 = fusion.exp %a0 : f32[m, 4]
  %a2 = fusion.reshape %a1 : f32[m, 2, 2]
  %a3 = fusion.permute %a2 dims [1, 0, 2] : f32[2, m, 2]
  %b0 = fusion.slice %x start [0, 4] step [1, 1] : f32[m, 8]
  %b1 = fusion.exp %b0 : f32[m, 8]
  %b2 = fusion.reshape %b1 : f32[m, 4, 2]
  %b3 = fusion.permute %b2 dims [1, 0, 2] : f32[4, m, 2]
  %y = fusion.cat %a3, %b3 dim 0 : f32[6, m, 2]
  fusion.return %y
}

// -----
// CHECK-LABEL:   @swapped_or_unlike_or_along_another_dimension
// CHECK-COUNT-3:   fusion.cat
fusion.func @swapped_or_unlike_or_along_another_dimension(%x: f32[2, 8]) -> (f32[2, 8], f32[2, 8], f32[4, 4]) {
  %a = fusion.slice %x start [0, 0] step [1, 1] : f32[2, 4]
  %b = fusion.slice %x start [0, 4] step [1, 1] : f32[2, 4]
  %swapped = fusion.cat %b, %a dim 1 : f32[2, 8]
  %p = fusion.exp %a : f32[2, 4]
  %q = fusion.neg %b : f32[2, 4]
  %unlike = fusion.cat %p, %q dim 1 : f32[2, 8]
  %stacked = fusion.cat %a, %b dim 0 : f32[4, 4]
  fusion.return %swapped, %unlike, %stacked
}

// -----
// CHECK-LABEL: @slices_of_a_cat
// CHECK-NEXT:    %both = fusion.cat
// CHECK-NEXT:    fusion.slice %y start [1] step [1] : f32[3]
// CHECK-NEXT:    %across = fusion.slice %both
fusion.func @slices_of_a_cat(%x: f32[4], %y: f32[4]) -> (f32[3]) {
  %both = fusion.cat %x, %y dim 0 : f32[8]
  %within = fusion.slice %both start [5] step [1] : f32[3]
  %across = fusion.slice %both start [2] step [1] : f32[3]
  %sum = fusion.add %within, %across : f32[3]
  fusion.return %sum
}
