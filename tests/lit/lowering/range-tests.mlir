// RUN: fuser-opt %s --split-input-file -p lower-to-gpu -t 'cuda{prelude=false}' | filecheck %s

// A thread whose last row is in range tests no other, and the warps wait for each other after a turn.
// CHECK-LABEL: unswitched(
// CHECK:         if (j_0 < n_0) {
// CHECK:           if ({{.*}}) {
// CHECK-NOT:         if
// CHECK:             = x_0[
// CHECK-NOT:         if
// CHECK:           } else {
// CHECK:             if ({{.*}} < m_0) {
// CHECK:               = x_0[
// CHECK:         __syncthreads();
// CHECK:         y_0[j_0] =
fusion.hint [m = 1000, n = 50]
fusion.func @main(%x: f32[m, n]) -> (f32[n]) {
  %y = fusion.alloc : f32[n]
  sched.launch @unswitched %x, %y
  fusion.return %y
}
sched.kernel @unswitched(%x: f32[m, n], %y: f32[n]) over [i = m, j = n] {
  %v = sched.load %x at i*n + j : f32
  %s = sched.reduce sum %v over [i] : f32
  sched.store %s, %y at j
  sched.split i by 8 into [rounds, rows]
  sched.bound j to 64
  sched.loops [j: thread, rounds: serial, rows: unroll]
  sched.unswitch
  sched.lockstep
}

// -----

// The guard proves the first six elements in range, so unrolling leaves tests only for the others.
// CHECK-LABEL: bounded(
// CHECK:         (j_0 < 6) | (j_0 < n_0)
fusion.hint [n = 7]
fusion.guard n >= 6
fusion.func @main(%x: f32[n]) -> (f32[n]) {
  %y = fusion.alloc : f32[n]
  sched.launch @bounded %x, %y
  fusion.return %y
}
sched.kernel @bounded(%x: f32[n], %y: f32[n]) over [j = n] {
  %v = sched.load %x at j : f32
  sched.store %v, %y at j
  sched.bound j to 8
  sched.loops [j: unroll]
}
