// RUN: fuser-opt %s --split-input-file -p remove-trivial-reductions | filecheck %s

// CHECK-LABEL: @one_of_two
// CHECK-NEXT:    %[[ROWS:.*]] = fusion.reshape %x : f32[m, n]
// CHECK-NEXT:    fusion.sum %[[ROWS]] dims [1] : f32[m]
fusion.func @one_of_two(%x: f32[m, 1, n]) -> (f32[m]) {
  %sum = fusion.sum %x dims [1, 2] : f32[m]
  fusion.return %sum
}

// -----
// The result is a copy, since a reduction never aliases its operand.
// CHECK-LABEL: @all
// CHECK-NEXT:    %[[FLAT:.*]] = fusion.reshape %x : f32[m]
// CHECK-NEXT:    fusion.copy %[[FLAT]]
// CHECK-NEXT:    fusion.return
fusion.func @all(%x: f32[m, 1]) -> (f32[m]) {
  %top = fusion.max %x dims [1] : f32[m]
  fusion.return %top
}

// -----
// A sum starts from 0.0, so the sum of one -0.0 is 0.0.
// CHECK-LABEL: @sum_of_one
// CHECK-NEXT:    %[[FLAT:.*]] = fusion.reshape %x : f32[m]
// CHECK-NEXT:    %[[ZERO:.*]] = fusion.constant 0.0
// CHECK-NEXT:    fusion.add %[[FLAT]], %[[ZERO]]
fusion.func @sum_of_one(%x: f32[m, 1]) -> (f32[m]) {
  %sum = fusion.sum %x dims [1] : f32[m]
  fusion.return %sum
}

// -----
// Equal elements still add up.
// CHECK-LABEL: @expanded
// CHECK-NEXT:    fusion.sum %x dims [1]
fusion.func @expanded(%x: f32[1, expanded n]) -> (f32[1]) {
  %sum = fusion.sum %x dims [1] : f32[1]
  fusion.return %sum
}
