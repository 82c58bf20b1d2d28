// Causal attention with a head size of 128.
fusion.hint [h = 64, n = 4096]

fusion.func @attention(%q: bf16[h, n, 128], %k: bf16[h, n, 128], %v: bf16[h, n, 128]) -> (bf16[h, n, 128]) {
  %product = fusion.scores %q, %k : f32[h, n, n]
  %scale = fusion.constant 0.088 : f32
  %scores = fusion.mul %product, %scale : f32[h, n, n]
  %places = fusion.iota : i64[n]
  %query = fusion.broadcast %places dims [1] : i64[expanded h, n, expanded n]
  %key = fusion.broadcast %places dims [2] : i64[expanded h, expanded n, n]
  %is_seen = fusion.ge %query, %key : i1[expanded h, n, n]
  %hidden = fusion.constant -inf : f32
  %masked = fusion.where %is_seen, %scores, %hidden : f32[h, n, n]
  %out, %top, %total = fusion.attend %masked, %v : bf16[h, n, 128], f32[h, n], f32[h, n]
  fusion.return %out
}
