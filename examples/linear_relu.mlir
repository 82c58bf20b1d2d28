// relu(x @ w.T + bias) on tensor cores, with a hand-written schedule.
fusion.hint [m = 200, n = 136, k = 200]

fusion.func @main(%x: bf16[m, k], %w: bf16[n, k], %bias: bf16[n]) -> (bf16[m, n]) {
  %y = fusion.alloc : bf16[m, n]
  sched.launch @linear %x, %w, %bias, %y
  fusion.return %y
}

sched.kernel @linear(%x: bf16[m, k], %w: bf16[n, k], %bias: bf16[n], %y: bf16[m, n]) over [i = m, j = n] {
  %a = sched.load %x at i*k + r : bf16
  %b = sched.load %w at j*k + r : bf16
  %product = sched.contract %a, %b over [r = k] : f32
  %c = sched.load %bias at j : bf16
  %wide = fusion.cast %c : f32
  %sum = fusion.add %product, %wide : f32
  %relu = fusion.relu %sum : f32
  %rounded = fusion.cast %relu : bf16
  sched.store %rounded, %y at i*n + j
  sched.split i by 128 into [i_tiles, i_tile]
  sched.split i_tile by 64 into [warpgroup, slab]
  sched.split slab by 16 into [warp, fragment]
  sched.split fragment by 8 into [half, quad]
  sched.split j by 128 into [j_tiles, j_tile]
  sched.split j_tile by 64 into [panels, panel]
  sched.split panel by 8 into [group, eight]
  sched.split eight by 2 into [lane, pair]
  sched.loops [i_tiles: grid, j_tiles: grid, warpgroup: thread, warp: thread, quad: thread, lane: thread, panels: unroll, group: unroll, half: unroll, pair: vector]
  sched.tensorize rows i columns j
  sched.persist 132
  sched.place %a in shared ring 0 depth 4
  sched.place %b in shared ring 0 depth 4
  sched.place %c in registers
  sched.place %y in shared depth 2
}
