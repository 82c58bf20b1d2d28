// The entry's arguments bind the symbols of the whole module.
// RUN: not fuser-opt %s --split-input-file 2>&1 | filecheck %s

// CHECK: scope-errors.mlir:5:1: error: fusion.guard: {{.*}} binds mn
fusion.guard mn <= 64
fusion.func @main(%x: f32[m, n]) -> () {
  fusion.return
}

// -----
// CHECK: error: sched.load: {{.*}} binds j
fusion.func @main(%x: f32[n]) -> () {
  fusion.return
}
sched.kernel @typo(%x: f32[n]) over [i = n] {
  %v = sched.load %x at j : f32
}

// -----
// CHECK: error: sched.kernel: {{.*}} binds i
fusion.func @main(%x: f32[n]) -> () {
  fusion.return
}
sched.kernel @triangle(%x: f32[n]) over [i = n, j = i] {}

// -----
// CHECK: error: sched.kernel: n is a symbol already
fusion.func @main(%x: f32[n]) -> () {
  fusion.return
}
sched.kernel @hides(%x: f32[n]) over [i = n] {
  sched.split i by 4 into [m, n]
}
