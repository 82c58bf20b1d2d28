// RUN: fuser-opt %s --split-input-file -p mark-aliases | filecheck %s

// CHECK-LABEL: @views_of_an_input
// CHECK-NEXT:    fusion.alias %x : f32[4, 3] strides [2, 8] offset 9
// CHECK-NEXT:    fusion.return
fusion.func @views_of_an_input(%x: f32[4, 8]) -> (f32[4, 3]) {
  %a = fusion.slice %x start [1, 1] step [1, 2] : f32[3, 4]
  %b = fusion.permute %a dims [1, 0] : f32[4, 3]
  fusion.return %b
}

// -----
// CHECK-LABEL: @view_of_an_output
// CHECK-NEXT:    %y = fusion.exp %x
// CHECK-NEXT:    fusion.alias %y : f32[32]
fusion.func @view_of_an_output(%x: f32[4, 8]) -> (f32[4, 8], f32[32]) {
  %y = fusion.exp %x : f32[4, 8]
  %flat = fusion.reshape %y : f32[32]
  fusion.return %y, %flat
}

// -----
// No strides describe the first, and the second asks for others than an alias would have.
// CHECK-LABEL: @must_be_copied
// CHECK-NOT:     fusion.alias
fusion.func @must_be_copied(%x: f32[4, 8]) -> (f32[32], f32[8, 4] strides [4, 1]) {
  %turned = fusion.permute %x dims [1, 0] : f32[8, 4]
  %flat = fusion.reshape %turned : f32[32]
  fusion.return %flat, %turned
}
