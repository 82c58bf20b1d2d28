// Kernels that no order of stages computes, and schedules that make no sense.
// RUN: not fuser-opt %s --split-input-file 2>&1 | filecheck %s

// CHECK: error: sched.load: the buffer holds f32
sched.kernel @k(%x: f32[m, n]) over [i = m, r = n] {
  %v = sched.load %x at r : f16
}

// -----
// CHECK: error: sched.kernel: fusion.neg cannot read a buffer
sched.kernel @k(%x: f32) over [] {
  %v = fusion.neg %x : f32
}

// -----
// CHECK: error: sched.kernel: an axis is declared twice
sched.kernel @k() over [i = 2, i = 3] {}

// -----
// CHECK: error: sched.kernel: index_bits must be 32 or 64
sched.kernel @k() over [] index_bits 16 {}

// -----
// CHECK: error: sched.reduce: unknown kind median
sched.kernel @k(%x: f32[m, n]) over [i = m, r = n] {
  %v = sched.load %x at i*n + r : f32
  %s = sched.reduce median %v over [r] : f32
}

// -----
// CHECK: error: sched.kernel: only the kernel's axes can be reduced
sched.kernel @k(%x: f32[m, n]) over [i = m, r = n] {
  %v = sched.load %x at i*n + r : f32
  %s = sched.reduce sum %v over [q] : f32
}

// -----
// CHECK: error: sched.kernel: reductions over different axes cannot share a kernel
sched.kernel @k(%x: f32[m, n]) over [i = m, r = n] {
  %v = sched.load %x at i*n + r : f32
  %s = sched.reduce sum %v over [r] : f32
  %t = sched.reduce sum %v over [i] : f32
}

// -----
// CHECK: error: sched.kernel: a stored value varies along an axis its address lacks
sched.kernel @k(%x: f32[m, n]) over [i = m, r = n] {
  %v = sched.load %x at i*n + r : f32
  sched.store %v, %x at i
}

// -----
// CHECK: error: sched.kernel: a carried reduction is known only after the last row
sched.kernel @k(%x: f32[m, n]) over [i = m, r = n] {
  %v = sched.load %x at i*n + r : f32
  %s = sched.reduce sum %v over [r] : f32
  %c = sched.reduce sum %v over [i] carried : f32
  sched.store %c, %x at i*n + r
}

// -----
// CHECK: error: sched.split: the factor must be positive, got 0
sched.kernel @k(%x: f32[m, n]) over [i = m, r = n] {
  sched.split r by 0 into [a, b]
}

// -----
// CHECK: error: sched.kernel: there is no loop q; there are i, r
sched.kernel @k(%x: f32[m, n]) over [i = m, r = n] {
  sched.split q by 4 into [a, b]
}

// -----
// CHECK: error: sched.kernel: the name i is taken
sched.kernel @k(%x: f32[m, n]) over [i = m, r = n] {
  sched.split r by 4 into [i, b]
}

// -----
// CHECK: error: sched.kernel: peel a loop before splitting it
sched.kernel @k(%x: f32[m, n]) over [i = m, r = n] {
  sched.split r by 4 into [a, b]
  sched.peel a by 4 phase 0 into [c, d]
}

// -----
// CHECK: error: sched.kernel: no binding is given for r
sched.kernel @k(%x: f32[m, n]) over [i = m, r = n] {
  sched.loops [i: grid]
}

// -----
// CHECK: error: sched.kernel: thread loop r needs a constant extent, not n; split or bound it
sched.kernel @k(%x: f32[m, n]) over [i = m, r = n] {
  sched.loops [i: grid, r: thread]
}

// -----
// CHECK: error: sched.kernel: the thread loops have 2048 iterations; the device allows 1024
sched.kernel @k(%x: f32[m, n]) over [i = m, r = n] {
  sched.bound r to 2048
  sched.loops [i: grid, r: thread]
}

// -----
// CHECK: error: sched.kernel: only one loop can be a vector
sched.kernel @k(%x: f32[m, n]) over [i = m, r = n] {
  sched.bound i to 2
  sched.bound r to 2
  sched.loops [i: vector, r: vector]
}

// -----
// CHECK: error: sched.kernel: sched.bound must come before sched.loops
sched.kernel @k(%x: f32[m, n]) over [i = m, r = n] {
  sched.loops [i: grid, r: serial]
  sched.bound r to 2
}

// -----
// CHECK: error: sched.kernel: loop both merges a reduced axis with one that is not
sched.kernel @k(%x: f32[m, n]) over [i = m, r = n] {
  %v = sched.load %x at i*n + r : f32
  %s = sched.reduce sum %v over [r] : f32
  sched.merge [i, r] into both
  sched.loops [both: serial]
}

// -----
// CHECK: error: sched.kernel: a reduction across the grid ends its kernel
sched.kernel @k(%x: f32[m, n]) over [i = m, r = n] {
  %v = sched.load %x at i*n + r : f32
  %s = sched.reduce sum %v over [r] : f32
  %d = fusion.sub %v, %s : f32
  sched.store %d, %x at i*n + r
  sched.loops [i: grid, r: grid]
}

// -----
// CHECK: error: sched.kernel: a value cannot be kept across serial loop r
sched.kernel @k(%x: f32[m, n]) over [i = m, r = n] {
  %v = sched.load %x at i*n + r : f32
  %s = sched.reduce sum %v over [r] : f32
  %d = fusion.sub %v, %s : f32
  sched.store %d, %x at i*n + r
  sched.loops [i: grid, r: serial]
  sched.place %v in registers for row
}

// -----
// CHECK: error: sched.place: expected one of registers, shared
sched.kernel @k(%x: f32[m, n]) over [i = m, r = n] {
  %v = sched.load %x at i*n + r : f32
  sched.place %v in cache for row
}

// -----
// CHECK: error: sched.kernel: an exchange needs 8 threads
sched.kernel @k(%x: f32[m, n]) over [i = m, r = n] {
  %v = sched.load %x at i*n + r : f32
  sched.bound i to 4
  sched.bound r to 8
  sched.loops [i: unroll, r: thread]
  sched.place %v in shared for iteration by [r: unroll, i: thread]
}

// -----
// CHECK: error: sched.card: unknown limit cores
sched.card [cores = 2]

// -----
// CHECK: error: sched.launch: argument 0 is declared f32[m, n], got f32[n, m]
fusion.func @f(%x: f32[n, m]) -> () {
  sched.launch @k %x
  fusion.return
}
sched.kernel @k(%x: f32[m, n]) over [i = m, r = n] {
}

// -----
// CHECK: error: sched.kernel: the unroll and vector loops have 2048 iterations
sched.kernel @k() over [i = 512, j = 4] {
  sched.loops [i: unroll, j: vector]
}

// -----
// CHECK: error: sched.kernel: the grid loops have 4294967296 iterations
sched.kernel @k() over [i = 65536, j = 65536] index_bits 64 {
  sched.loops [i: grid, j: grid]
}

// -----
// CHECK: error: sched.kernel: the loops along i count past 32 bits
sched.kernel @k(%x: f32[n]) over [i = n] {
  sched.split i by 1073741824 into [a, b]
  sched.loops [a: serial, b: grid]
}

// -----
// CHECK: error: sched.kernel: 4 blocks of 1024 threads do not fit on a multiprocessor
sched.kernel @k() over [i = 1024] {
  sched.loops [i: thread]
  sched.occupancy 4
}

// -----
// CHECK: error: sched.kernel: a value is placed twice
sched.kernel @k(%x: f32[32]) over [r = 32] {
  %v = sched.load %x at r : f32
  %s = sched.reduce sum %v over [r] : f32
  sched.loops [r: thread]
  sched.place %v in registers for row
  sched.place %v in shared for iteration
}

// -----
// CHECK: error: sched.kernel: what follows a reduction across the grid is computed by a second kernel
sched.kernel @k(%x: f32[32]) over [r = 32] {
  %v = sched.load %x at r : f32
  %s = sched.reduce sum %v over [r] : f32
  %t = fusion.neg %s : f32
  sched.loops [r: grid]
  sched.place %t in shared for iteration
}

// -----
// CHECK: error: sched.split: a schedule belongs inside its kernel
sched.split i by 4 into [a, b]
