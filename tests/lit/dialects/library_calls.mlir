// A library call must fit the signature of its function.
// RUN: not fuser-opt %s --split-input-file 2>&1 | filecheck %s

// CHECK: there is no function svd
fusion.func @unknown_function(%x: f32[n]) -> (f32[n]) {
  %y = fusion.library svd %x : f32[n]
  fusion.return %y
}

// -----

// CHECK: cumsum needs the option dim
fusion.func @missing_option(%x: f32[n]) -> (f32[n]) {
  %y = fusion.library cumsum %x : f32[n]
  fusion.return %y
}

// -----

// CHECK: expected 2 operands for matmul, got 1
fusion.func @missing_operand(%x: f32[n]) -> (f32) {
  %y = fusion.library matmul %x : f32
  fusion.return %y
}
