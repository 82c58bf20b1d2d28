// The module below is written as it prints, and survives both the custom and the generic syntax.
// RUN: grep -v '^//' %s > %t
// RUN: fuser-opt %s | grep . | diff %t -
// RUN: fuser-opt %s --print-op-generic | fuser-opt | grep . | diff %t -
builtin.module {
  sched.card [arch = 80, cluster_blocks = 1]
  fusion.func @main(%x: f32[m, n], %picks: i64[m]) -> (f32[m]) {
    %y = fusion.alloc : f32[m]
    sched.launch @body %x, %picks, %y
    fusion.return %y
  }
  sched.kernel @body(%x: f32[m, n], %picks: i64[m], %y: f32[m]) over [i = m, r = n] index_bits 64 {
    %pick = sched.load %picks at i : i64
    sched.subscript %pick named column below n mask [i >= 1]
    %picked = sched.load %x at i*n + column mask [i >= 1] : f32
    %where = sched.index r + 1 : i64
    %inside = sched.holds [r < n, r mod 2 == 0] : i1
    %v = sched.load %x at i*n + r : f32
    %top, %sum = sched.reduce softmax %v over [r] : f32, f32
    %anchor, %offset, %m2, %count = sched.reduce welford %v over [r] partial : f32, f32, f32, f32
    %columns = sched.reduce sum %v over [i] carried : f32
    sched.store %picked, %y at i
  }
  sched.kernel @rows(%x: f32[m, n], %y: f32[m]) over [i = m, r = n] scheduler mine {
    %v = sched.load %x at i*n + r : f32
    %sum = sched.reduce sum %v over [r] resumes : f32
    sched.store %sum, %y at i
    sched.peel r by 4 phase i*n into [packs, lane]
    sched.split packs by 32 into [turns, t]
    sched.bound turns to 2
    sched.loops [i: grid, t: thread, turns: unroll, lane: vector]
    sched.place %v in shared for row
    sched.start_early
    sched.occupancy 4
  }
  sched.kernel @tiles(%x: f32[8, 8], %y: f32[8, 8]) over [a = 2, b = 4, j = 8] {
    %v = sched.load %x at 4*a + b + 8*j : f32
    sched.store %v, %y at 32*a + 8*b + j
    sched.merge [a, b] into i
    sched.loops [i: thread, j: thread]
    sched.place %v in shared for iteration by [j: thread, i: thread]
  }
}
