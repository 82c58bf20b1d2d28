// RUN: fuser-opt %s -p lower-to-gpu | filecheck %s

fusion.guard n mod 8 == 0
fusion.func @main(%x: bf16[n], %w: f32[n] strides [3]) -> (bf16[n]) {
  %y = fusion.alloc : bf16[n]
  // CHECK: cuda.launch @widths %x, %w, %y blocks {{.*}}n
  sched.launch @widths %x, %w, %y
  fusion.return %y
}

// A strided operand is read by the element, and narrows neither of the others. One test covers a
// whole pack, since the guard rules out a part of one.
// CHECK:      "gpu.block_id"
// CHECK:      "gpu.thread_id"
// CHECK:      scf.if
// CHECK-NOT:  scf.if
// CHECK:        vector.load %x[%{{.*}}] : memref<?xbf16>, vector<8xbf16>
// CHECK-NOT:  scf.if
// CHECK:        memref.load %w[
// CHECK:        vector.store %{{.*}}, %y[%{{.*}}] : memref<?xbf16>, vector<8xbf16>
// CHECK:      sym_name = "widths", cuda.threads = 128
sched.kernel @widths(%x: bf16[n], %w: f32[n] strides [3], %y: bf16[n]) over [i = n] {
  %v = sched.load %x at i : bf16
  %scale = sched.load %w at 3*i : f32
  %wide = fusion.cast %v : f32
  %product = fusion.mul %wide, %scale : f32
  %narrow = fusion.cast %product : bf16
  sched.store %narrow, %y at i
  sched.split i by 8 into [packs, lane]
  sched.split packs by 128 into [blocks, t]
  sched.loops [blocks: grid, t: thread, lane: vector]
}

// What divisions remain use a multiplier from the host.
// CHECK:      !cuda.divisor
// CHECK:      cuda.divide
// CHECK:      sym_name = "merged"
sched.kernel @merged(%x: f32[n], %y: f32[n, n]) over [i = n, j = n] {
  %v = sched.load %x at j : f32
  sched.store %v, %y at i*n + j
  sched.merge [i, j] into all
  sched.split all by 128 into [blocks, t]
  sched.loops [blocks: grid, t: thread]
}

// CHECK:      arith.select
// CHECK:      memref.load %x[
// CHECK:      cuda.check_index
// CHECK:      memref.store
// CHECK:      sym_name = "gather"
sched.kernel @gather(%x: f32[n], %picks: i64[32], %y: f32[32]) over [i = 32] {
  %pick = sched.load %picks at i : i64
  sched.subscript %pick named k below n
  %v = sched.load %x at k : f32
  sched.store %v, %y at i
  sched.loops [i: thread]
}
