// Divides each row by its sum. A block of 64 threads takes one row and keeps it in registers.
fusion.hint [m = 6, n = 400]
fusion.guard n mod 4 == 0

fusion.func @main(%x: f32[m, n]) -> (f32[m, n]) {
  %y = fusion.alloc : f32[m, n]
  sched.launch @normalize %x, %y
  fusion.return %y
}

sched.kernel @normalize(%x: f32[m, n], %y: f32[m, n]) over [i = m, r = n] {
  %v = sched.load %x at i*n + r : f32
  %sum = sched.reduce sum %v over [r] : f32
  %share = fusion.div %v, %sum : f32
  sched.store %share, %y at i*n + r
  sched.split r by 4 into [vectors, element]
  sched.split vectors by 64 into [iteration, thread]
  sched.bound iteration to 2
  sched.loops [i: grid, thread: thread, iteration: unroll, element: vector]
  sched.place %v in registers for row
}
