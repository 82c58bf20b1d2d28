// What the parser rejects.
// RUN: not fuser-opt %s --split-input-file 2>&1 | filecheck %s

// CHECK: error: expected a dtype, one of
fusion.func @f(%x: float[4]) -> () {
  fusion.return
}

// -----
// CHECK: error: expected a size expression
fusion.func @f(%x: f32[4, ?]) -> () {
  fusion.return
}

// -----
// CHECK: error: sizes, strides and offsets cannot be negative
fusion.func @f(%x: f32[-1]) -> () {
  fusion.return
}

// -----
// CHECK: error: expected 2 strides, got 1
fusion.func @f(%x: f32[4, 8] strides [1]) -> () {
  fusion.return
}

// -----
// CHECK: error: a 'scalar' value cannot have dimensions
fusion.func @f(%x: f32[4] scalar) -> () {
  fusion.return
}

// -----
// CHECK: error: only an integer scalar can name a size
fusion.func @f(%x: f32 scalar = n) -> () {
  fusion.return
}

// -----
// CHECK: error: a divisor must be positive, got 0
fusion.func @f(%x: f32[n/0]) -> () {
  fusion.return
}

// -----
// CHECK: error: expected one of ==, <, <=, >, >=
fusion.guard n

// -----
// CHECK: error: %nothing is not defined at this point
fusion.func @f() -> () {
  %y = fusion.neg %nothing : f32
  fusion.return
}

// -----
// CHECK: error: {{.*}}dims
fusion.func @f(%x: f32[4, 8]) -> () {
  %y = fusion.sum %x : f32
  fusion.return
}

// -----
// CHECK: error: {{.*}}the result type
fusion.func @f(%x: f32[4, 8]) -> () {
  %y = fusion.neg %x
  fusion.return
}

// -----
// CHECK: error: {{.*}}fusion.frobnicate
fusion.func @f(%x: f32[4, 8]) -> () {
  %y = fusion.frobnicate %x : f32[4, 8]
  fusion.return
}
