// RUN: fuser-opt %s | fuser-opt | filecheck %s
fusion.func @main(%a: f32[m, k], %b: f32[k, n], %pool: f32[m, n], %event: object) -> (f32[m, n]) {
  // CHECK: %y = fusion.opaque "aten.mm.default" %a, %b arguments "x0, x1" : f32[m, n] strides [n, 1]
  %y = fusion.opaque "aten.mm.default" %a, %b arguments "x0, x1" : f32[m, n] strides [n, 1]
  // CHECK: fusion.opaque "streams.wait" %event arguments "x0" fence{{$}}
  fusion.opaque "streams.wait" %event arguments "x0" fence
  // CHECK: sizes [m] arguments "x0, [x1], n0, scale=-inf, dtype=torch.int8" into [0] shares [1] : f32[m, n]
  %new = fusion.opaque "my.write.default" %pool, %y sizes [m] arguments "x0, [x1], n0, scale=-inf, dtype=torch.int8" into [0] shares [1] : f32[m, n]
  fusion.return %new
}
