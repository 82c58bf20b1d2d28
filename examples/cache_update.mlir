// cache[:, t] = 2 * row, for a cache of n rows in each of 8 heads.
fusion.hint [n = 4096, t = 17]

fusion.func @main(%cache: f32[8, n, 64], %row: f32[8, 1, 64], %at: i64 scalar = t) -> () {
  %twice = fusion.add %row, %row : f32[8, 1, 64]
  %new = fusion.insert_slice %cache, %twice start [0, t, 0] step [1, 1, 1] : f32[8, n, 64]
  %done = fusion.update %cache, %new : f32[8, n, 64]
  fusion.return
}
