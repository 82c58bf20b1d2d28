// RUN: fuser-opt %s --split-input-file -p lower-to-gpu -t 'cuda{prelude=false}' | filecheck %s

// Rows of 7 move in packs of 8, and each thread then reads its own row from shared memory.
// CHECK-LABEL: buffered(
// CHECK:         async_copy<8>(buffer_0 + {{.*}}, x_0 +
// CHECK:         async_wait();
// CHECK:         __syncthreads();
// CHECK:         = buffer_0[
// CHECK:         buffer_1[{{.*}}] =
// CHECK:         __syncthreads();
// CHECK:         store_vector(y_0 +
fusion.hint [m = 1000]
fusion.func @main(%x: bf16[m, 7]) -> (bf16[m, 7]) {
  %y = fusion.alloc : bf16[m, 7]
  sched.launch @buffered %x, %y
  fusion.return %y
}
sched.kernel @buffered(%x: bf16[m, 7], %y: bf16[m, 7]) over [i = m, j = 7] {
  %v = sched.load %x at 7*i + j : bf16
  sched.store %v, %y at 7*i + j
  sched.split i by 32 into [blocks, rows]
  sched.loops [blocks: grid, rows: thread, j: unroll]
  sched.place %x in shared
  sched.place %y in shared
}

// -----

// The parts of a cat have rows of their own lengths. The buffers are refilled in each turn of the
// first serial loop, and the second runs within them.
// CHECK-LABEL: parts(
// CHECK:         for (Index rounds_0 = 0;
// CHECK:           async_copy<8>(buffer_0 + {{.*}}, x_0 +
// CHECK:           async_copy<8>(buffer_1 + {{.*}}, y_0 +
// CHECK:           __syncthreads();
// CHECK:           for (Index batch_0 = 0; batch_0 < 4;
// CHECK:             = buffer_0[
// CHECK:             = buffer_1[
// CHECK:           __syncthreads();
fusion.hint [m = 1000]
fusion.func @main(%x: bf16[m, 3], %y: bf16[m, 5]) -> (f32[8]) {
  %z = fusion.alloc : f32[8]
  sched.launch @parts %x, %y, %z
  fusion.return %z
}
sched.kernel @parts(%x: bf16[m, 3], %y: bf16[m, 5], %z: f32[8]) over [i = m, j = 8] {
  %a = sched.load %x at 3*i + j mask [j < 3] : bf16
  %b = sched.load %y at 5*i + j - 3 mask [j >= 3] : bf16
  %c = fusion.cast %a : f32
  %d = fusion.cast %b : f32
  %v = fusion.add %c, %d : f32
  %s = sched.reduce sum %v over [i] : f32
  sched.store %s, %z at j
  sched.split i by 8 into [turns, rows]
  sched.split turns by 4 into [rounds, batch]
  sched.loops [rows: thread, j: thread, rounds: serial, batch: serial]
  sched.place %x in shared
  sched.place %y in shared
}

// -----

// No pointer is `const __restrict__`, which would let a load move ahead of the wait.
// CHECK-LABEL: early(
// CHECK-NEXT:    float* x_0,
// CHECK:         grid_dependency_wait();
// CHECK-NEXT:    launch_dependents();
// CHECK:         = x_0[
fusion.func @main(%x: f32[32]) -> (f32[32]) {
  %y = fusion.alloc : f32[32]
  sched.launch @early %x, %y
  fusion.return %y
}
sched.kernel @early(%x: f32[32], %y: f32[32]) over [i = 32] {
  %v = sched.load %x at i : f32
  sched.store %v, %y at i
  sched.loops [i: thread]
  sched.start_early
}
