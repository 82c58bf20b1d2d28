// One sum, spread ever further.
// RUN: fuser-opt %s -p finish-grid-reductions,lower-to-gpu | filecheck %s

// CHECK:      cuda.launch @grid %x, %y, %[[PARTIALS:.*]] blocks 64
// CHECK-NEXT: cuda.launch @grid_finish %[[PARTIALS]], %y
fusion.func @main(%x: f32[8, 1024]) -> (f32[8]) {
  %y = fusion.alloc : f32[8]
  sched.launch @grid %x, %y
  fusion.return %y
}

// CHECK:      scf.for
// CHECK-NOT:  cuda.shuffle
// CHECK-NOT:  cuda.shared
// CHECK:      sym_name = "thread"
sched.kernel @thread(%x: f32[8, 1024], %y: f32[8]) over [i = 8, r = 1024] {
  %v = sched.load %x at 1024*i + r : f32
  %sum = sched.reduce sum %v over [r] : f32
  sched.store %sum, %y at i
  sched.loops [i: thread, r: serial]
}

// CHECK:      cuda.shuffle
// CHECK-NOT:  "gpu.barrier"
// CHECK:      sym_name = "warp", cuda.threads = 256 : i64}
sched.kernel @warp(%x: f32[8, 1024], %y: f32[8]) over [i = 8, r = 1024] {
  %v = sched.load %x at 1024*i + r : f32
  %sum = sched.reduce sum %v over [r] : f32
  sched.store %sum, %y at i
  sched.split r by 32 into [turns, lane]
  sched.loops [i: thread, lane: thread, turns: serial]
}

// CHECK:      cuda.shuffle
// CHECK:      %[[WARPS:.*]] = cuda.shared 0 : memref<4xf32
// CHECK:      memref.store %{{.*}}, %[[WARPS]][
// CHECK:      "gpu.barrier"
// CHECK-NOT:  "gpu.barrier"
// CHECK:      sym_name = "block"
sched.kernel @block(%x: f32[8, 1024], %y: f32[8]) over [i = 8, r = 1024] {
  %v = sched.load %x at 1024*i + r : f32
  %sum = sched.reduce sum %v over [r] : f32
  sched.store %sum, %y at i
  sched.split r by 128 into [turns, t]
  sched.loops [i: grid, t: thread, turns: serial]
}

// CHECK:      cuda.open_mailboxes
// CHECK:      cuda.await_cluster
// CHECK:      cuda.send
// CHECK:      cuda.receive
// CHECK:      sym_name = "cluster", {{.*}}cuda.cluster = 8
sched.kernel @cluster(%x: f32[8, 1024], %y: f32[8]) over [i = 8, r = 1024] {
  %v = sched.load %x at 1024*i + r : f32
  %sum = sched.reduce sum %v over [r] : f32
  sched.store %sum, %y at i
  sched.split r by 128 into [blocks, t]
  sched.loops [i: grid, blocks: cluster, t: thread]
}

// No atomics: each block has its own slot, and a second kernel adds them in order.
// CHECK-NOT:  atomic
// CHECK:      memref.store %{{.*}}, %partials[
// CHECK:      sym_name = "grid"
// CHECK:      load %partials[
// CHECK:      sym_name = "grid_finish"
sched.kernel @grid(%x: f32[8, 1024], %y: f32[8]) over [i = 8, r = 1024] {
  %v = sched.load %x at 1024*i + r : f32
  %sum = sched.reduce sum %v over [r] : f32
  sched.store %sum, %y at i
  sched.split r by 128 into [blocks, t]
  sched.loops [i: grid, blocks: grid, t: thread]
}
