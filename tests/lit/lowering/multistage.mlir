// Without TMA and wgmma, all warps copy the tiles ahead of the step that multiplies them.
// RUN: fuser-opt %s -p lower-to-gpu,lower-multistage | fuser-opt | filecheck %s

// CHECK-NOT:  ptx.tensor_map
// CHECK:      gpu.barrier
// CHECK:      scf.for %ahead
// CHECK:        cuda.async_copy {{.*}} count {{.*}}slots = 8
// CHECK:        cuda.async_copy {{.*}} count {{.*}}slots = 2
// CHECK:        ptx.copy_commit
// CHECK:      scf.for %step
// CHECK:        ptx.copy_wait pending 1
// CHECK-NEXT:   gpu.barrier
// CHECK:        ptx.copy_commit
// CHECK:        ptx.ldmatrix %left
// CHECK:        ptx.ldmatrix %right{{.*}} transposed
// CHECK:        ptx.mma %sums
// CHECK-NOT:  tile.
sched.card [arch = 80]

fusion.func @main(%x: bf16[64, 256], %w: bf16[256, 62]) -> (f32[64, 62]) {
  %y = fusion.alloc : f32[64, 62]
  sched.launch @product %x, %w, %y
  fusion.return %y
}

sched.kernel @product(%x: bf16[64, 256], %w: bf16[256, 62], %y: f32[64, 62]) over [i = 64, j = 62] {
  %a = sched.load %x at i*256 + r : bf16
  %b = sched.load %w at r*62 + j : bf16
  %product = sched.contract %a, %b over [r = 256] : f32
  sched.store %product, %y at i*62 + j
  sched.split i by 64 into [i_tiles, slab]
  sched.split slab by 16 into [warp, fragment]
  sched.split fragment by 8 into [half, quad]
  sched.split j by 64 into [j_tiles, panel]
  sched.split panel by 8 into [group, eight]
  sched.split eight by 2 into [lane, pair]
  sched.loops [i_tiles: grid, j_tiles: grid, warp: thread, quad: thread, lane: thread, group: unroll, half: unroll, pair: vector]
  sched.tensorize rows i columns j mma_sync
  sched.persist 108
  sched.place %a in shared ring 0 depth 3
  sched.place %b in shared ring 0 depth 3
}
