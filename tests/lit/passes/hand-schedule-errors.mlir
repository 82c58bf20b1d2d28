// Schedules of graphs that cannot be applied.
// RUN: not fuser-opt %s --split-input-file -p fusion-to-gpu 2>&1 | filecheck %s

// CHECK: error: {{.*}}starts with its one sched.space
fusion.func @main(%x: f32[4]) -> (f32[4]) {
  %y = fusion.neg %x : f32[4]
  sched.loops [i: grid]
  fusion.return %y
}

// -----
// CHECK: error: sched.space: expected 1 distinct names
fusion.func @main(%x: f32[4]) -> (f32[4]) {
  sched.space %x over [i, j]
  fusion.return %x
}

// -----
// CHECK: error: {{.*}}there is no loop j
fusion.func @main(%x: f32[4]) -> (f32[4]) {
  %y = fusion.neg %x : f32[4]
  sched.space %y over [i]
  sched.loops [j: grid]
  fusion.return %y
}

// -----
// CHECK: error: {{.*}}no binding is given for j
fusion.func @main(%x: f32[4, 4]) -> (f32[4, 4]) {
  %y = fusion.neg %x : f32[4, 4]
  sched.space %y over [i, j]
  sched.loops [i: grid]
  fusion.return %y
}

// -----
// CHECK: error: {{.*}}a graph places a tensor for a row, or by other loops
fusion.func @main(%x: f32[4]) -> (f32[4]) {
  %y = fusion.neg %x : f32[4]
  sched.space %y over [i]
  sched.loops [i: grid]
  sched.place %x in shared
  fusion.return %y
}

// -----
// CHECK: error: {{.*}}to be one kernel, but an output does not fit the iteration space
fusion.func @main(%x: f32[4], %z: f32[3, 5]) -> (f32[4], f32[3, 5]) {
  %y = fusion.neg %x : f32[4]
  %w = fusion.neg %z : f32[3, 5]
  sched.space %y over [i]
  sched.loops [i: grid]
  fusion.return %y, %w
}
