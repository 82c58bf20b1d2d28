// Schedules that do not fit mma.sync, nested reductions, the skipping of a block, or early loads.
// RUN: not fuser-opt %s --split-input-file 2>&1 | filecheck %s

// CHECK: error: sched.kernel: sched.mma needs a sum of products of values that are widened from 16 bits
sched.kernel @k(%x: f16[8, 64], %w: bf16[8, 64], %y: f32[8, 8]) over [i = 8, j = 8, r = 64] {
  %a = sched.load %x at 64*i + r : f16
  %b = sched.load %w at 64*j + r : bf16
  %wide_a = fusion.cast %a : f32
  %wide_b = fusion.cast %b : f32
  %term = fusion.mul %wide_a, %wide_b : f32
  %sum = sched.reduce sum %term over [r] : f32
  sched.store %sum, %y at 8*i + j
  sched.split i by 2 into [lane, pair]
  sched.split r by 4 into [own, depth]
  sched.loops [j: thread, lane: thread, own: unroll, depth: unroll, pair: unroll]
  sched.mma %sum depth depth columns [lane, pair]
}

// -----
// CHECK: error: sched.kernel: for sched.mma, the last thread loops have 8 and 4 iterations
sched.kernel @k(%x: bf16[8, 64], %w: bf16[8, 64], %y: f32[8, 8]) over [i = 8, j = 8, r = 64] {
  %a = sched.load %x at 64*i + r : bf16
  %b = sched.load %w at 64*j + r : bf16
  %wide_a = fusion.cast %a : f32
  %wide_b = fusion.cast %b : f32
  %term = fusion.mul %wide_a, %wide_b : f32
  %sum = sched.reduce sum %term over [r] : f32
  sched.store %sum, %y at 8*i + j
  sched.split i by 2 into [lane, pair]
  sched.split r by 4 into [own, depth]
  sched.loops [lane: thread, j: thread, own: unroll, depth: unroll, pair: unroll]
  sched.mma %sum depth depth columns [lane, pair]
}

// -----
// CHECK: error: sched.kernel: sched.mma names unrolled loops, and the last thread loop
sched.kernel @k(%x: bf16[8, 64], %w: bf16[8, 64], %y: f32[8, 8]) over [i = 8, j = 8, r = 64] {
  %a = sched.load %x at 64*i + r : bf16
  %b = sched.load %w at 64*j + r : bf16
  %wide_a = fusion.cast %a : f32
  %wide_b = fusion.cast %b : f32
  %term = fusion.mul %wide_a, %wide_b : f32
  %sum = sched.reduce sum %term over [r] : f32
  sched.store %sum, %y at 8*i + j
  sched.split i by 2 into [lane, pair]
  sched.split r by 4 into [own, depth]
  sched.loops [j: thread, lane: thread, own: unroll, depth: unroll, pair: unroll]
  sched.mma %sum depth depth
}

// -----
// CHECK: error: sched.kernel: in sched.mma, the depth is summed
sched.kernel @k(%x: bf16[8, 64], %w: bf16[8, 64], %y: f32[8, 8]) over [i = 8, j = 8, r = 64] {
  %a = sched.load %x at 64*i + r : bf16
  %b = sched.load %w at 64*j + r : bf16
  %wide_a = fusion.cast %a : f32
  %wide_b = fusion.cast %b : f32
  %term = fusion.mul %wide_a, %wide_b : f32
  %sum = sched.reduce sum %term over [r] : f32
  sched.store %sum, %y at 8*i + j
  sched.split i by 2 into [lane, pair]
  sched.split r by 4 into [own, depth]
  sched.loops [j: thread, lane: thread, own: unroll, depth: unroll, pair: unroll]
  sched.mma %sum depth lane
}

// -----
// CHECK: error: sched.kernel: for sched.mma, a thread unrolls a multiple of 4 more along the depth
sched.kernel @k(%x: bf16[8, 64], %w: bf16[8, 64], %y: f32[8, 8]) over [i = 8, j = 8, r = 64] {
  %a = sched.load %x at 64*i + r : bf16
  %b = sched.load %w at 64*j + r : bf16
  %wide_a = fusion.cast %a : f32
  %wide_b = fusion.cast %b : f32
  %term = fusion.mul %wide_a, %wide_b : f32
  %sum = sched.reduce sum %term over [r] : f32
  sched.store %sum, %y at 8*i + j
  sched.split i by 2 into [lane, pair]
  sched.split r by 4 into [own, depth]
  sched.loops [j: thread, lane: thread, own: serial, depth: unroll, pair: unroll]
  sched.mma %sum depth depth columns [lane, pair]
}

// -----
// CHECK: error: sched.kernel: with a nested reduction, bind all that is reduced to thread, unroll or vector
sched.kernel @k(%x: f32[8, 64], %y: f32) over [r = 8, d = 64] {
  %v = sched.load %x at 64*r + d : f32
  %sum = sched.reduce sum %v over [d] nested : f32
  %top = sched.reduce max %sum over [r] : f32
  sched.store %top, %y at 0
  sched.loops [d: thread, r: serial]
}

// -----
// CHECK: error: sched.kernel: sched.skip_unless needs a value that is the same for a whole block
sched.kernel @k(%x: f32[8, 64], %flags: i1[8], %y: f32[8]) over [i = 8, r = 64] {
  %v = sched.load %x at 64*i + r : f32
  %sum = sched.reduce sum %v over [r] : f32
  %flag = sched.load %flags at i : i1
  %zero = fusion.constant 0.0 : f32
  %chosen = fusion.where %flag, %sum, %zero : f32
  sched.store %chosen, %y at i
  sched.loops [i: thread, r: thread]
  sched.skip_unless %flag
}

// -----
// CHECK: error: sched.kernel: a store needs a reduction that would be skipped
sched.kernel @k(%x: f32[8, 64], %flags: i1[8], %y: f32[8]) over [i = 8, r = 64] {
  %v = sched.load %x at 64*i + r : f32
  %sum = sched.reduce sum %v over [r] : f32
  %flag = sched.load %flags at i : i1
  %zero = fusion.constant 0.0 : f32
  %chosen = fusion.where %flag, %sum, %zero : f32
  sched.store %sum, %y at i
  sched.loops [i: grid, r: thread]
  sched.skip_unless %flag
}

// -----
// CHECK: error: sched.kernel: only a settled argument can be loaded before the previous kernel has ended
sched.kernel @k(%x: f32[8, 64], %y: f32[8]) over [i = 8, r = 64] settled [] {
  %v = sched.load %x at 64*i + r : f32
  %sum = sched.reduce sum %v over [r] : f32
  sched.store %sum, %y at i
  sched.loops [i: grid, r: thread]
  sched.preload %v early
}

// -----
// CHECK: error: sched.kernel: a kernel that lists nothing as settled must wait before it releases the next
sched.kernel @k(%x: f32[8, 64], %y: f32[8]) over [i = 8, r = 64] {
  %v = sched.load %x at 64*i + r : f32
  %sum = sched.reduce sum %v over [r] : f32
  sched.store %sum, %y at i
  sched.loops [i: grid, r: thread]
  sched.start_early releasing
}

// -----
// CHECK: error: sched.kernel: sched.read_once takes loads of arguments that are not written
sched.kernel @k(%x: f32[8, 64], %y: f32[8]) over [i = 8, r = 64] {
  %v = sched.load %x at 64*i + r : f32
  %sum = sched.reduce sum %v over [r] : f32
  sched.store %sum, %y at i
  sched.loops [i: grid, r: thread]
  sched.read_once %sum
}

// -----
// CHECK: error: sched.kernel: sched.deal needs the last thread loop to take a row
sched.kernel @k(%x: f32[8, 64], %y: f32[8]) over [i = 8, r = 64] {
  %v = sched.load %x at 64*i + r : f32
  %sum = sched.reduce sum %v over [r] : f32
  sched.store %sum, %y at i
  sched.loops [i: thread, r: serial]
  sched.deal
}
