// RUN: not fuser-opt %s --split-input-file -p lower-to-gpu 2>&1 | filecheck %s

// CHECK: error: {{.*}}can only buffer an argument that it reads row by row
fusion.func @main(%x: f32[64, 8]) -> (f32[64, 8]) {
  %y = fusion.alloc : f32[64, 8]
  sched.launch @k %x, %y
  fusion.return %y
}
sched.kernel @k(%x: f32[64, 8], %y: f32[64, 8]) over [i = 64, j = 8] {
  %v = sched.load %x at i + 64*j : f32
  sched.store %v, %y at 8*i + j
  sched.loops [i: grid, j: thread]
  sched.place %x in shared
}

// -----

// CHECK: error: {{.*}}a block must take rows that are neighbours
fusion.func @main(%x: f32[64, 8]) -> (f32[64, 8]) {
  %y = fusion.alloc : f32[64, 8]
  sched.launch @k %x, %y
  fusion.return %y
}
sched.kernel @k(%x: f32[64, 8], %y: f32[64, 8]) over [i = 64, j = 8] {
  %v = sched.load %x at 8*i + j : f32
  sched.store %v, %y at 8*i + j
  sched.split i by 4 into [high, low]
  sched.loops [low: grid, high: thread, j: thread]
  sched.place %x in shared
}

// -----

// CHECK: error: {{.*}}all grid and serial loops must run along the first axes
fusion.func @main(%x: f32[64, 8]) -> (f32[64, 8]) {
  %y = fusion.alloc : f32[64, 8]
  sched.launch @k %x, %y
  fusion.return %y
}
sched.kernel @k(%x: f32[64, 8], %y: f32[64, 8]) over [i = 64, j = 8] {
  %v = sched.load %x at 8*i + j : f32
  sched.store %v, %y at 8*i + j
  sched.loops [j: grid, i: thread]
  sched.place %x in shared
}
