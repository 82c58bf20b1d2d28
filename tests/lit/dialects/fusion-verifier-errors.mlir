// Graphs whose shapes or dtypes can never agree.
// RUN: not fuser-opt %s --split-input-file 2>&1 | filecheck %s

// CHECK: error: fusion.add: sizes differ in dimension 1: 8 and 9
fusion.func @f(%x: f32[4, 8], %y: f32[4, 9]) -> () {
  %z = fusion.add %x, %y : f32[4, 8]
  fusion.return
}

// -----
// CHECK: error: fusion.add: operands have ranks [1, 2]; broadcast them first
fusion.func @f(%x: f32[4, 8], %y: f32[8]) -> () {
  %z = fusion.add %x, %y : f32[4, 8]
  fusion.return
}

// -----
// CHECK: error: fusion.add: operands are f32 and f16; cast them first
fusion.func @f(%x: f32[4, 8], %y: f16[4, 8]) -> () {
  %z = fusion.add %x, %y : f32[4, 8]
  fusion.return
}

// -----
// CHECK: error: fusion.add: expected 2 operands, got 1
fusion.func @f(%x: f32[4, 8]) -> () {
  %z = fusion.add %x : f32[4, 8]
  fusion.return
}

// -----
// CHECK: error: fusion.exp: i32 operands are not supported
fusion.func @f(%x: i32[4]) -> () {
  %y = fusion.exp %x : i32[4]
  fusion.return
}

// -----
// CHECK: error: fusion.lt: expected a result of dtype i1
fusion.func @f(%x: f32[4, 8]) -> () {
  %y = fusion.lt %x, %x : f32[4, 8]
  fusion.return
}

// -----
// CHECK: error: fusion.neg: the result f32[expanded 4, 8] calls a dimension expanded
fusion.func @f(%x: f32[4, 8]) -> () {
  %y = fusion.neg %x : f32[expanded 4, 8]
  fusion.return
}

// -----
// CHECK: error: fusion.where: the condition must be i1, got f32
fusion.func @f(%x: f32[4, 8]) -> () {
  %y = fusion.where %x, %x, %x : f32[4, 8]
  fusion.return
}

// -----
// CHECK: error: fusion.constant: 0.5 is not a value of i32
fusion.func @f() -> () {
  %c = fusion.constant 0.5 : i32
  fusion.return
}

// -----
// CHECK: error: fusion.broadcast: size 8 does not stretch to 9
fusion.func @f(%x: f32[4, 8]) -> () {
  %y = fusion.broadcast %x dims [0, 1] : f32[4, 9]
  fusion.return
}

// -----
// CHECK: error: fusion.broadcast: dims [1, 0] must ascend
fusion.func @f(%x: f32[4, 8]) -> () {
  %y = fusion.broadcast %x dims [1, 0] : f32[8, 4]
  fusion.return
}

// -----
// CHECK: error: fusion.reshape: cannot reshape [4, 8] to [33]
fusion.func @f(%x: f32[4, 8]) -> () {
  %y = fusion.reshape %x : f32[33]
  fusion.return
}

// -----
// CHECK: error: fusion.permute: [0, 0] is no permutation
fusion.func @f(%x: f32[4, 8]) -> () {
  %y = fusion.permute %x dims [0, 0] : f32[4, 4]
  fusion.return
}

// -----
// CHECK: error: fusion.slice: the slice leaves dimension 1
fusion.func @f(%x: f32[4, 8]) -> () {
  %y = fusion.slice %x start [0, 2] step [1, 2] : f32[4, 4]
  fusion.return
}

// -----
// CHECK: error: fusion.pad: the fill must be f32 of rank 0
fusion.func @f(%x: f32[4, 8]) -> () {
  %y = fusion.pad %x, %x low [0, 0] : f32[4, 9]
  fusion.return
}

// -----
// CHECK: error: fusion.cat: sizes differ in dimension 0
fusion.func @f(%x: f32[4, 8]) -> () {
  %y = fusion.cat %x, %x dim 0 : f32[9, 8]
  fusion.return
}

// -----
// CHECK: error: fusion.gather: the index must be an integer
fusion.func @f(%x: f32[4, 8]) -> () {
  %y = fusion.gather %x, %x dim 0 : f32[4, 8]
  fusion.return
}

// -----
// CHECK: error: fusion.sum: dims [2] are not all below rank 2
fusion.func @f(%x: f32[4, 8]) -> () {
  %y = fusion.sum %x dims [2] : f32[4]
  fusion.return
}

// -----
// CHECK: error: fusion.sum: the kept and the declared sizes differ
fusion.func @f(%x: f32[4, 8]) -> () {
  %y = fusion.sum %x dims [1] : f32[8]
  fusion.return
}

// -----
// CHECK: error: fusion.welford: expected 2 results
fusion.func @f(%x: f32[4, 8]) -> () {
  %y = fusion.welford %x dims [1] : f32[4]
  fusion.return
}

// -----
// CHECK: error: fusion.alias: an alias of f32 cannot be i32
fusion.func @f(%x: f32[4, 8]) -> () {
  %y = fusion.alias %x : i32[32]
  fusion.return
}

// -----
// CHECK: error: fusion.call: @nowhere is no fusion.func
fusion.func @f(%x: f32[4, 8]) -> () {
  %y = fusion.call @nowhere %x : f32
  fusion.return
}

// -----
// CHECK: error: fusion.return: result 0 is declared f32[4], got f32[4, 8]
fusion.func @f(%x: f32[4, 8]) -> (f32[4]) {
  fusion.return %x
}

// -----
// CHECK: error: fusion.func: no size, stride or scalar of an argument binds q
fusion.func @f(%x: f32[4, 8]) -> () {
  %y = fusion.reshape %x : f32[q]
  fusion.return
}

// -----
// CHECK: error: fusion.func: arith.constant cannot be part of a fusion
fusion.func @f() -> () {
  %c = arith.constant 1 : i32
  fusion.return
}

// -----
// CHECK: error: fusion.hint: the hint for m must be a number
fusion.hint [m = n]

// -----
// CHECK: error: fusion.hint: the step of m must be a positive number
fusion.hint [m = 4] varying_by [m = 0]

// -----
// CHECK: error: fusion.hint: the hint for m is no multiple of 8
fusion.hint [m = 4] varying_by [m = 8]
