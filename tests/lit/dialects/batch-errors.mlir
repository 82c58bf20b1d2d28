// What is wrong with these batches.
// RUN: not fuser-opt %s --split-input-file -p lower-to-gpu 2>&1 | filecheck %s

// CHECK: error: expected at least one entry, and the same symbols and constants in each
fusion.func @f(%a: f32[4], %b: f32[4]) -> () {
  sched.launch @k %a, %b batch [[length = 4], [size = 4]]
  fusion.return
}

// -----
// CHECK: error: sched.launch: argument 0 of entry 1 is declared f32[8], got f32[4, 2] strides [4, 1]
fusion.func @f(%a: f32[4, 2], %b: f32[4, 2] strides [4, 1]) -> () {
  sched.launch @k %a, %b batch [[length = 8], [length = 8]]
  fusion.return
}
sched.kernel @k(%x: f32[length]) over [i = length] {
  %v = sched.load %x at i : f32
  sched.store %v, %x at i
}

// -----
// CHECK: error: sched.launch: the entry [] with [1.0 : f64] does not fit the leading arguments
fusion.func @f(%a: f32[4]) -> () {
  sched.launch @k %a batch [[] with [1.0 : f64]]
  fusion.return
}
sched.kernel @k(%v: f32 scalar, %x: f32[4]) over [i = 4] {
  sched.store %v, %x at i
}

// -----
// CHECK: n is a symbol already, so a batch cannot bind it
fusion.func @f(%a: f32[n]) -> () {
  sched.launch @k %a batch [[n = n]]
  fusion.return
}
sched.kernel @k(%x: f32[n]) over [i = n] {
  %v = sched.load %x at i : f32
  sched.store %v, %x at i
}

// -----
// CHECK: error: an entry breaks the guard length mod 4 == 0
fusion.guard length mod 4 == 0
fusion.func @f(%a: f32[8], %b: f32[7]) -> () {
  sched.launch @k %a, %b batch [[length = 8], [length = 7]]
  fusion.return
}
sched.kernel @k(%x: f32[length]) over [i = length] {
  %v = sched.load %x at i : f32
  sched.store %v, %x at i
}

// -----
// CHECK: error: in @k, the hints exceed a sched.bound
fusion.func @f(%a: f32[33], %b: f32[7]) -> () {
  sched.launch @k %a, %b batch [[length = 33], [length = 7]]
  fusion.return
}
sched.kernel @k(%x: f32[length]) over [i = length] {
  %v = sched.load %x at i : f32
  sched.store %v, %x at i
  sched.bound i to 32
  sched.loops [i: thread]
}

// -----
// CHECK: error: @k is launched both with and without a batch
fusion.func @f(%a: f32[4]) -> () {
  sched.launch @k %a batch [[]]
  sched.launch @k %a
  fusion.return
}
sched.kernel @k(%x: f32[4]) over [i = 4] {
  %v = sched.load %x at i : f32
  sched.store %v, %x at i
}
