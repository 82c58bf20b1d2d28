// A sum over dimensions of size 1 leaves one pointwise kernel, with no reduction in it.
// RUN: fuser-opt %s --split-input-file -p fusion-to-gpu | filecheck %s

// CHECK-LABEL: @declared_as_1
// CHECK:         cuda.launch
// CHECK-NOT:     cuda.launch
// CHECK-NOT:     cuda.shuffle
// CHECK:         cuda.scheduler = "pointwise"
fusion.hint [m = 64, n = 512]
fusion.func @declared_as_1(%a: f32[m, n, 1, 1], %b: f32[m, n, 1, 1]) -> (f32[m, n, 1, 1], f32[64, 512, 1, 1]) {
  %zero = fusion.constant 0.0 : f32
  %one = fusion.constant 1.0 : f32
  %s = fusion.add %a, %b : f32[m, n, 1, 1]
  %is_low = fusion.le %s, %zero : i1[m, n, 1, 1]
  %relu = fusion.where %is_low, %zero, %s : f32[m, n, 1, 1]
  %r = fusion.cast %relu : f32[m, n, 1, 1]
  %sum = fusion.sum %r dims [2, 3] : f32[m, n]
  %sums = fusion.broadcast %sum dims [0, 1] : f32[64, 512, 1, 1]
  %mean = fusion.div %sums, %one : f32[64, 512, 1, 1]
  fusion.return %r, %mean
}

// -----
// CHECK-LABEL: @found_to_be_1(%x: f32[m, n, 1, 1])
// CHECK:         cuda.launch
// CHECK-NOT:     cuda.launch
// CHECK-NOT:     cuda.shuffle
// CHECK:         cuda.scheduler = "pointwise"
fusion.hint [m = 10, n = 5, h = 1, w = 1]
fusion.func @found_to_be_1(%x: f32[m, n, h, w]) -> (f32[m, n, 1]) {
  %one = fusion.constant 1.0 : f32
  %more = fusion.add %x, %one : f32[m, n, h, w]
  %sum = fusion.sum %more dims [2, 3] : f32[m, n]
  %y = fusion.broadcast %sum dims [0, 1] : f32[m, n, 1]
  fusion.return %y
}
