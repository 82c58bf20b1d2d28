// A kernel with a hand-written schedule: each warp sums one row, and a block has four warps.
fusion.hint [m = 10, n = 1000]
fusion.guard n mod 4 == 0

fusion.func @main(%x: f32[m, n]) -> (f32[m]) {
  %y = fusion.alloc : f32[m]
  sched.launch @row_sums %x, %y
  fusion.return %y
}

sched.kernel @row_sums(%x: f32[m, n], %y: f32[m]) over [i = m, r = n] {
  %v = sched.load %x at i*n + r : f32
  %sum = sched.reduce sum %v over [r] : f32
  sched.store %sum, %y at i
  sched.split i by 4 into [block, warp]
  sched.split r by 4 into [packs, element]
  sched.split packs by 32 into [turn, lane]
  sched.loops [block: grid, warp: thread, lane: thread, turn: serial, element: vector]
}
