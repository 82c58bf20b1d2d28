// RUN: fuser-opt %s --split-input-file -p move-pad | filecheck %s

// CHECK-LABEL: @to_the_loads
// CHECK-DAG:     %[[X:.*]] = fusion.pad %x, %{{.*}} low [1] : bf16[n + 3]
// CHECK-DAG:     %[[Y:.*]] = fusion.pad %y, %{{.*}} low [1] : f32[n + 3]
// CHECK-DAG:     %[[C:.*]] = fusion.cast %[[X]] : f32[n + 3]
// CHECK:         fusion.mul %[[C]], %[[Y]] : f32[n + 3]
// CHECK-NEXT:    fusion.return
fusion.func @to_the_loads(%x: bf16[n], %y: f32[n]) -> (f32[n + 3]) {
  %zero = fusion.constant 0.0 : f32
  %wide = fusion.cast %x : f32[n]
  %product = fusion.mul %wide, %y : f32[n]
  %padded = fusion.pad %product, %zero low [1] : f32[n + 3]
  fusion.return %padded
}

// -----
// exp(0) is 1, neg(0) is -0, and the scalar may be infinite.
// CHECK-LABEL: @fill_would_change
// CHECK-NOT:     fusion.pad %x
// CHECK:         fusion.return
fusion.func @fill_would_change(%x: f32[4], %s: f32 scalar) -> (f32[5], f32[5], f32[5]) {
  %zero = fusion.constant 0.0 : f32
  %e = fusion.exp %x : f32[4]
  %n = fusion.neg %x : f32[4]
  %m = fusion.mul %x, %s : f32[4]
  %a = fusion.pad %e, %zero low [1] : f32[5]
  %b = fusion.pad %n, %zero low [1] : f32[5]
  %c = fusion.pad %m, %zero low [1] : f32[5]
  fusion.return %a, %b, %c
}

// -----
// CHECK-LABEL: @pads_of_pads
// CHECK:         fusion.pad %x, %one low [3] : f32[9]
// CHECK:         fusion.pad %trimmed, %one
// CHECK:         fusion.pad %grown, %two
fusion.func @pads_of_pads(%x: f32[4]) -> (f32[9], f32[4], f32[9]) {
  %one = fusion.constant 1.0 : f32
  %two = fusion.constant 2.0 : f32
  %grown = fusion.pad %x, %one low [1] : f32[6]
  %merged = fusion.pad %grown, %one low [2] : f32[9]
  %trimmed = fusion.pad %x, %one low [-1] : f32[3]
  %regrown = fusion.pad %trimmed, %one low [1] : f32[4]
  %other_fill = fusion.pad %grown, %two low [2] : f32[9]
  fusion.return %merged, %regrown, %other_fill
}
