// RUN: fuser-opt %s --split-input-file -p propagate-layouts | filecheck %s

// CHECK: @follows_the_input({{.*}}) -> (f32[4, 8] strides [1, 4])
fusion.func @follows_the_input(%x: f32[4, 8] strides [1, 4]) -> (f32[4, 8]) {
  %y = fusion.exp %x : f32[4, 8]
  fusion.return %y
}

// -----
// CHECK: @declared({{.*}}) -> (f32[4, 8] strides [8, 1])
fusion.func @declared(%x: f32[4, 8] strides [1, 4]) -> (f32[4, 8] strides [8, 1]) {
  %y = fusion.exp %x : f32[4, 8]
  fusion.return %y
}
