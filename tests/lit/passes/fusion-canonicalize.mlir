// RUN: fuser-opt %s --split-input-file -p fusion-canonicalize | filecheck %s

// CHECK-LABEL: @idle_ops
// CHECK-NEXT:    %y = fusion.exp %x
// CHECK-NEXT:    fusion.return %y
fusion.func @idle_ops(%x: f32[n]) -> (f32[n]) {
  %one = fusion.constant 1.0 : f32
  %yes = fusion.constant true : i1
  %dead = fusion.sin %x : f32[n]
  %a = fusion.cast %x : f32[n]
  %b = fusion.mul %one, %a : f32[n]
  %c = fusion.neg %b : f32[n]
  %d = fusion.neg %c : f32[n]
  %e = fusion.where %yes, %d, %one : f32[n]
  %y = fusion.exp %e : f32[n]
  fusion.return %y
}

// -----
// A result that was computed does not turn into an alias of the input.
// CHECK-LABEL: @returned
// CHECK-NEXT:    fusion.copy %x
fusion.func @returned(%x: f32[n]) -> (f32[n]) {
  %one = fusion.constant 1.0 : f32
  %y = fusion.div %x, %one : f32[n]
  fusion.return %y
}

// -----
// -0.0 + 0.0 is 0.0, and inf * 0.0 is NaN.
// CHECK-LABEL: @float_zero
// CHECK:         fusion.add %x, %zero
// CHECK-NEXT:    fusion.mul %x, %zero
fusion.func @float_zero(%x: f32[n]) -> (f32[n], f32[n]) {
  %zero = fusion.constant 0.0 : f32
  %a = fusion.add %x, %zero : f32[n]
  %b = fusion.mul %x, %zero : f32[n]
  fusion.return %a, %b
}

// -----
// What a dead op required of the sizes outlives it.
// CHECK:       fusion.check n == 6 otherwise "reshape: cannot reshape [n] to [2, 3]"
// CHECK-NEXT:  @dead_reshape
// CHECK-NEXT:    fusion.return
fusion.func @dead_reshape(%x: f32[n]) -> () {
  %y = fusion.reshape %x : f32[2, 3]
  fusion.return
}
