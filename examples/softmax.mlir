// A softmax over the rows of a bfloat16 matrix, computed in float32.
fusion.hint [m = 32768, n = 4096]

fusion.func @softmax(%x: bf16[m, n]) -> (bf16[m, n]) {
  %wide = fusion.cast %x : f32[m, n]
  %top = fusion.max %wide dims [1] : f32[m]
  %tops = fusion.broadcast %top dims [0] : f32[m, expanded n]
  %shifted = fusion.sub %wide, %tops : f32[m, n]
  %e = fusion.exp %shifted : f32[m, n]
  %total = fusion.sum %e dims [1] : f32[m]
  %scale = fusion.reciprocal %total : f32[m]
  %scales = fusion.broadcast %scale dims [0] : f32[m, expanded n]
  %p = fusion.mul %e, %scales : f32[m, n]
  %y = fusion.cast %p : bf16[m, n]
  fusion.return %y
}
