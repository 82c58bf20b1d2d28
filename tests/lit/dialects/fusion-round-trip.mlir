// The module below is written as it prints, and survives both the custom and the generic syntax.
// RUN: grep -v '^//' %s > %t
// RUN: fuser-opt %s | grep . | diff %t -
// RUN: fuser-opt %s --print-op-generic | fuser-opt | grep . | diff %t -
builtin.module {
  fusion.hint [m = 4, n = 8, k = -2] varying_by [n = 4]
  fusion.let [half = n/2]
  fusion.guard n mod 8 == 0
  fusion.guard m*n <= 1024
  fusion.check k < m otherwise "k is \22too\22 large"
  fusion.func @every_op(%x: f32[m, n], %t: bf16[expanded m, n] strides [0, s] offset o, %i: i64[m, 2], %k: i64 scalar = k, %h: f64 host) -> (f32[m], f32[n, m] strides [1, n]) {
    %nan = fusion.constant nan : f32
    %low = fusion.constant -inf : f32
    %zero = fusion.constant -0.0 : f32
    %tiny = fusion.constant 1.0e-30 : f64
    %yes = fusion.constant true : i1
    %least = fusion.constant -9223372036854775808 : i64
    %size = fusion.size (m mod 3) + max(k, 0) + (n/2) : i64
    %iota = fusion.iota : i64[n]
    %wide = fusion.cast %t : f32[expanded m, n]
    %sum = fusion.add %x, %wide : f32[m, n]
    %less = fusion.lt %sum, %zero : i1[m, n]
    %pick = fusion.where %less, %nan, %sum : f32[m, n]
    %copy = fusion.copy %pick : f32[m, n]
    %cut = fusion.boundary %copy : f32[m, n]
    %cube = fusion.broadcast %x dims [0, 2] : f32[m, expanded 3, n]
    %flat = fusion.reshape %x : f32[m*n]
    %turned = fusion.permute %x dims [1, 0] : f32[n, m]
    %odd = fusion.slice %x start [0, 1] step [1, 2] : f32[m, n/2]
    %padded = fusion.pad %x, %low low [0, 1] : f32[m, n + 3]
    %both = fusion.cat %x, %padded dim 1 : f32[m, 2*n + 3]
    %taken = fusion.gather %x, %i dim 1 : f32[m, 2]
    %total = fusion.sum %x dims [0, 1] : f32
    %product = fusion.prod %x dims [0] : f32[n]
    %top = fusion.max %x dims [1] : f32[m]
    %bottom = fusion.min %x dims [1] : f32[m]
    %mean, %m2 = fusion.welford %x dims [1] : f32[m], f32[m]
    %space = fusion.alloc : f32[m]
    %view = fusion.alias %x : f32[n, m] strides [1, n]
    %called = fusion.call @segment %space : f32[m]
    fusion.return %called, %view
  }
  fusion.func @segment(%x: f32[m]) -> (f32[m]) {
    %y = fusion.neg %x : f32[m]
    fusion.return %y
  }
}
