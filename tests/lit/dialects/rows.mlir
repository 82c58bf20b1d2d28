// Scans and selections: their syntax, and what the verifiers reject.
// RUN: not fuser-opt %s --split-input-file 2>&1 | filecheck %s

// CHECK-DAG: fusion.scan argmax %x dim 1 reverse : f32[m, 8], i64[m, 8]
// CHECK-DAG: fusion.locate argmin %x dim 1 : f32[m, 1], i64[m, 1]
// CHECK-DAG: fusion.sort %x dim 1 descending unstable : f32[m, 2], i64[m, 2]
fusion.func @main(%x: f32[m, 8]) -> () {
  %a, %i = fusion.scan argmax %x dim 1 reverse : f32[m, 8], i64[m, 8]
  %b, %j = fusion.locate argmin %x dim 1 : f32[m, 1], i64[m, 1]
  %c, %k = fusion.sort %x dim 1 descending unstable : f32[m, 2], i64[m, 2]
  fusion.return
}

// -----
// CHECK-DAG: error: fusion.scan: logsumexp needs a float operand
fusion.func @main(%x: i32[8]) -> () {
  %a = fusion.scan logsumexp %x dim 0 : i32[8]
  fusion.return
}

// -----
// CHECK-DAG: error: fusion.locate: an empty row has no extreme
fusion.func @main(%x: f32[0]) -> () {
  %a, %i = fusion.locate argmax %x dim 0 : f32[1], i64[1]
  fusion.return
}

// -----
// CHECK-DAG: error: fusion.sort: a row of 8 has no first 9 elements
fusion.func @main(%x: f32[8]) -> () {
  %a, %i = fusion.sort %x dim 0 : f32[9], i64[9]
  fusion.return
}

// -----
// CHECK-DAG: error: sched.reduce: an index must be i32 or i64
sched.kernel @k(%x: f32[n]) over [r = n] {
  %v = sched.load %x at r : f32
  %a, %i = sched.reduce argmax %v, %v over [r] : f32, f32
}

// -----
// CHECK-DAG: error: sched.kernel: a scanned axis can have one grid loop and within it one serial loop
sched.kernel @k(%x: f32[64]) over [r = 64] {
  %v = sched.load %x at r : f32
  %p = sched.scan sum %v over [r] : f32
  sched.split r by 8 into [lane, turn]
  sched.loops [lane: thread, turn: serial]
}

// -----
// CHECK-DAG: error: sched.kernel: a serial loop cannot serve scans in both directions
sched.kernel @k(%x: f32[n]) over [r = n] {
  %v = sched.load %x at r : f32
  %p = sched.scan sum %v over [r] : f32
  %q = sched.scan sum %p over [r] reverse : f32
  sched.loops [r: serial]
}

// -----
// CHECK-DAG: error: sched.kernel: to sort, loop r needs an extent that is a power of two
sched.kernel @k(%x: f32[24]) over [r = 24] {
  %v = sched.load %x at r : f32
  %s, %i = sched.sort %v over [r] : f32, i32
  sched.loops [r: thread]
}
