// A segment's product gets an axis of its own, and the kernel a tile.
// RUN: fuser-opt %s -p form-kernels,schedule | filecheck %s

// CHECK:      sched.kernel @product0({{.*}}) over [i = 8192, j = 4096] scheduler matmul
// CHECK-NEXT:   %[[A:.*]] = sched.load %x at 1024*i + s : bf16
// CHECK-NEXT:   %[[B:.*]] = sched.load %w at j + 4096*s : bf16
// CHECK-NEXT:   sched.contract %[[A]], %[[B]] over [s = 1024] : f32
// CHECK:        %[[R:.*]] = sched.load %r at 4096*i + j
// CHECK:        sched.loops [i_tiles: grid, j_tiles: grid, i_cluster: cluster, i_slab: unroll, j_panel: unroll, i_warp: thread, i_quad: thread, j_lane: thread, j_group: unroll, i_half: unroll, j_pair: vector]
// CHECK-NEXT:   sched.tensorize rows i columns j
// CHECK-NEXT:   sched.persist 132 teams 2 band 6
// CHECK-NEXT:   sched.place %[[A]] in shared ring 0 depth 5
// CHECK-NEXT:   sched.place %[[B]] in shared ring 0 depth 5
// CHECK-NEXT:   sched.place %[[R]] in shared ring 1 depth 2
// CHECK-NEXT:   sched.place %out in shared depth 2
sched.params @product0 set [tile_rows = 128, tile_columns = 128, teams = 2, cluster_rows = 2]
fusion.func @main(%x: bf16[8192, 1024], %w: bf16[1024, 4096], %r: bf16[8192, 4096]) -> (bf16[8192, 4096]) {
  %y = fusion.call @product0 %x, %w, %r : bf16[8192, 4096]
  fusion.return %y
}
fusion.func @product0(%x: bf16[8192, 1024], %w: bf16[1024, 4096], %r: bf16[8192, 4096]) -> (bf16[8192, 4096]) {
  %p = fusion.contract %x, %w : f32[8192, 4096]
  %h = fusion.cast %p : bf16[8192, 4096]
  %y = fusion.add %h, %r : bf16[8192, 4096]
  fusion.return %y
}
