// RUN: fuser-opt %s --split-input-file -p concretize | filecheck %s

// Sizes of 1, sizes that must be equal and dense strides move into the signature.
// CHECK:       fusion.guard a >= 2
// CHECK:       @learns(%x: f32[a, 1], %y: f32[a] strides [1])
fusion.hint [a = 4, b = 1, c = 4, k = 1, o = 0]
fusion.func @learns(%x: f32[a, b], %y: f32[c] strides [k] offset o) -> (f32[a]) {
  %flat = fusion.reshape %x : f32[a*b]
  %sum = fusion.add %flat, %y : f32[a*b]
  fusion.return %sum
}

// -----
// Sizes that only happen to be equal stay apart, and none becomes a constant.
// CHECK:       @keeps(%x: f32[m, n])
fusion.hint [m = 8, n = 8]
fusion.func @keeps(%x: f32[m, n]) -> (f32[m, n]) {
  %y = fusion.neg %x : f32[m, n]
  fusion.return %y
}
