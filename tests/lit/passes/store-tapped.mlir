// RUN: fuser-opt %s --split-input-file -p store-tapped | filecheck %s

// Each element of %y would be computed eight times.
// CHECK-LABEL: @dear
// CHECK:         %y = fusion.erf
// CHECK-NEXT:    %[[S:.*]] = fusion.boundary %y : f32[64]
// CHECK-NEXT:    fusion.window %[[S]]
// CHECK-NEXT:    fusion.window %[[S]]
fusion.func @dear(%x: f32[64]) -> (f32[256]) {
  %y = fusion.erf %x : f32[64]
  %a = fusion.window %y dim 0 start -2 steps [1] divisor 4 : f32[256]
  %b = fusion.window %y dim 0 start 2 steps [1] divisor 4 : f32[256]
  %sum = fusion.add %a, %b : f32[256]
  fusion.return %sum
}

// -----
// CHECK-LABEL: @cheap
// CHECK-NOT:     fusion.boundary
fusion.func @cheap(%x: f32[64]) -> (f32[256]) {
  %y = fusion.relu %x : f32[64]
  %a = fusion.window %y dim 0 start -2 steps [1] divisor 4 : f32[256]
  %b = fusion.window %y dim 0 start 2 steps [1] divisor 4 : f32[256]
  %sum = fusion.add %a, %b : f32[256]
  fusion.return %sum
}

// -----
// CHECK-LABEL: @windows_that_do_not_overlap
// CHECK-NOT:     fusion.boundary
fusion.func @windows_that_do_not_overlap(%x: f32[64]) -> (f32[32]) {
  %y = fusion.erf %x : f32[64]
  %a = fusion.window %y dim 0 start 0 steps [2] divisor 1 : f32[32]
  %b = fusion.window %y dim 0 start 1 steps [2] divisor 1 : f32[32]
  %sum = fusion.add %a, %b : f32[32]
  fusion.return %sum
}

// -----
// The repeats of two dimensions multiply. The value is stored once, where it is returned.
// CHECK-LABEL: @stored_anyway
// CHECK:         %[[S:.*]] = fusion.boundary %y : f32[8, 8] strides [1, 8]
// CHECK-NEXT:    %rows = fusion.window %[[S]]
// CHECK-NEXT:    %both = fusion.window %rows
// CHECK-NEXT:    fusion.return %both, %[[S]]
fusion.func @stored_anyway(%x: f32[8, 8]) -> (f32[24, 24], f32[8, 8]) {
  %y = fusion.erf %x : f32[8, 8]
  %saved = fusion.copy %y : f32[8, 8] strides [1, 8]
  %rows = fusion.window %y dim 0 start 0 steps [1] divisor 3 : f32[24, 8]
  %both = fusion.window %rows dim 1 start 0 steps [1] divisor 3 : f32[24, 24]
  fusion.return %both, %saved
}
