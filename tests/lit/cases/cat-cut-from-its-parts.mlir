// A cat takes plain operands, so a segmented module can be printed and go through the passes again.
// RUN: fuser-opt %s --split-input-file -p concretize,segment \
// RUN:   | fuser-opt --split-input-file -p remove-empty,move-split-cat,move-pad,segment,fusion-to-gpu \
// RUN:   | filecheck %s --check-prefix AGAIN
// RUN: fuser-opt %s --split-input-file -p concretize,remove-empty,segment | filecheck %s

// AGAIN-LABEL: @heads
// AGAIN:         cuda.launch
// CHECK-LABEL: @heads
// CHECK:       fusion.func @segment0
// CHECK:         fusion.cat
fusion.hint [b = 4, h = 6, s = 64, d = 128, w = 768]
fusion.func @heads(%q: f32[b, h, s, d], %k: f32[b, h, s, d], %v: f32[b, s, w], %q_scale: f32 scalar, %k_scale: f32 scalar, %unused: i64 scalar) -> (f32[b, s, 2*d*h + w], f32[2*d*h + w]) {
  %q1 = fusion.mul %q, %q_scale : f32[b, h, s, d]
  %q2 = fusion.permute %q1 dims [0, 2, 1, 3] : f32[b, s, h, d]
  %q3 = fusion.reshape %q2 : f32[b, s, d*h]
  %k1 = fusion.mul %k, %k_scale : f32[b, h, s, d]
  %k2 = fusion.permute %k1 dims [0, 1, 3, 2] : f32[b, h, d, s]
  %k3 = fusion.permute %k2 dims [0, 2, 1, 3] : f32[b, d, h, s]
  %k4 = fusion.reshape %k3 : f32[b, s, d*h]
  %joined = fusion.cat %q3, %k4, %v dim 2 : f32[b, s, 2*d*h + w]
  %sum = fusion.sum %joined dims [0, 1] : f32[2*d*h + w]
  fusion.return %joined, %sum
}

// -----
// AGAIN-LABEL: @empty_parts
// AGAIN:         cuda.launch
// CHECK-LABEL: @empty_parts
// CHECK-NEXT:    fusion.call @segment0 %x :
// CHECK-NEXT:    fusion.call @segment1 %x :
// CHECK-NEXT:    fusion.return
fusion.hint [n = 2, m = 0]
fusion.func @empty_parts(%x: i64[n], %e: i64[m]) -> (i64[m + n], i64[3*m + 2*n]) {
  %zero = fusion.constant 0 : i64
  %five = fusion.constant 5 : i64
  %ten = fusion.constant 10 : i64
  %is_negative = fusion.lt %x, %zero : i1[n]
  %shift = fusion.where %is_negative, %five, %zero : i64[n]
  %wrapped = fusion.add %x, %shift : i64[n]
  %c = fusion.cat %e, %wrapped dim 0 : i64[m + n]
  %first = fusion.add %c, %ten : i64[m + n]
  %left = fusion.cat %e, %c dim 0 : i64[2*m + n]
  %right = fusion.add %c, %five : i64[m + n]
  %second = fusion.cat %left, %right dim 0 : i64[3*m + 2*n]
  fusion.return %first, %second
}

// -----
// AGAIN-LABEL:   @pads_in_another_segment
// AGAIN-COUNT-2:   cuda.launch
// CHECK-LABEL:   @pads_in_another_segment
// CHECK:         fusion.func @segment0
// CHECK:           fusion.pad
// CHECK:         fusion.func @segment1
// CHECK-NEXT:      fusion.cat
fusion.func @pads_in_another_segment(%x: f32[4]) -> (f32[11]) {
  %zero = fusion.constant 0.0 : f32
  %padded = fusion.pad %x, %zero low [0] : f32[7]
  %cut = fusion.boundary %padded : f32[7]
  %y = fusion.cat %cut, %x dim 0 : f32[11]
  fusion.return %y
}
