// RUN: not fuser-opt %s --split-input-file 2>&1 | filecheck %s

// CHECK: error: fusion.window: the divisor must be positive
fusion.func @no_divisor(%x: f32[4]) -> (f32[4]) {
  %y = fusion.window %x dim 0 start 0 steps [1] divisor 0 : f32[4]
  fusion.return %y
}

// -----
// CHECK: error: fusion.window: expected a result of rank 2
fusion.func @a_dimension_for_each_step(%x: f32[4]) -> (f32[4]) {
  %y = fusion.window %x dim 0 start 0 steps [1, 1] divisor 1 : f32[4]
  fusion.return %y
}

// -----
// CHECK: error: fusion.window: sizes differ in dimension 1: 3 and 5
fusion.func @other_dimensions_stay(%x: f32[4, 3]) -> (f32[8, 5]) {
  %y = fusion.window %x dim 0 start 0 steps [1] divisor 2 : f32[8, 5]
  fusion.return %y
}

// -----
// CHECK: error: fusion.window: the empty dimension 0 has no nearest element
fusion.func @empty(%x: f32[0]) -> (f32[4]) {
  %y = fusion.window %x dim 0 start 0 steps [1] divisor 1 : f32[4]
  fusion.return %y
}
