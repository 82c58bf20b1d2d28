// Schedules that verify, but cannot be lowered as they stand.
// RUN: not fuser-opt %s --split-input-file -p lower-to-gpu 2>&1 | filecheck %s

// CHECK: refusals.mlir:5:1: error: @across reduces across the grid; run finish-grid-reductions first
sched.kernel @across(%x: f32[64], %y: f32) over [r = 64] {
  %v = sched.load %x at r : f32
  %sum = sched.reduce sum %v over [r] : f32
  sched.store %sum, %y at 0
  sched.loops [r: grid]
}

// -----
// CHECK: error: in @short, the hints exceed a sched.bound
fusion.hint [n = 33]
sched.kernel @short(%x: f32[n], %y: f32[n]) over [i = n] {
  %v = sched.load %x at i : f32
  sched.store %v, %y at i
  sched.bound i to 32
  sched.loops [i: thread]
}

// -----
// CHECK: error: @greedy needs 128 bytes of shared memory; the device allows 64
sched.card [block_shared = 64]
sched.kernel @greedy(%x: f32[32], %y: f32[32]) over [r = 32] {
  %v = sched.load %x at r : f32
  %sum = sched.reduce sum %v over [r] : f32
  %p = fusion.div %v, %sum : f32
  sched.store %p, %y at r
  sched.loops [r: thread]
  sched.place %v in shared for row
}
