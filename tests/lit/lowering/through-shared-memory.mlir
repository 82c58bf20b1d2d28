// RUN: fuser-opt %s --split-input-file -p lower-to-gpu -t 'cuda{prelude=false}' | filecheck %s

// Rows of 7 move in packs of 8, and each thread then reads its own row from shared memory.
// CHECK-LABEL: buffered(
// CHECK:         load_pack<8>(x_0 +
// CHECK:         store_pack(buffer_0 +
// CHECK:         __syncthreads();
// CHECK:         = buffer_0[
// CHECK:         buffer_1[{{.*}}] =
// CHECK:         __syncthreads();
// CHECK:         store_pack(y_0 +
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
  sched.buffer %x
  sched.buffer %y
}

// -----

// No pointer is `const __restrict__`, which would let a load move ahead of the wait.
// CHECK-LABEL: early(
// CHECK-NEXT:    float* x_0,
// CHECK:         await_previous_kernel();
// CHECK-NEXT:    release_next_kernel();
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
