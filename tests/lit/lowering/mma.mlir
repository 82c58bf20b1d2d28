// Sums on tensor cores, in kernels that are otherwise ordinary.
// RUN: fuser-opt %s -p fusion-to-gpu -t 'cuda{prelude=false}' | filecheck %s
// RUN: fuser-run %s --check

fusion.hint [m = 5, n = 21, k = 200]
fusion.guard k mod 8 == 0

fusion.func @main(%x: bf16[m, k], %w: bf16[n, k], %q: bf16[3, 64], %keys: bf16[2, 30, 64], %seen: i1[2]) -> (f32[m, n], f32[2, 3, 64]) {
  %y = fusion.alloc : f32[m, n]
  sched.launch @product %x, %w, %y
  %z = fusion.alloc : f32[2, 3, 64]
  sched.launch @two_products %q, %keys, %seen, %z
  fusion.return %y, %z
}

// Each quad loads a row of both factors, and its lanes take neighbouring vectors of it.
// CHECK-LABEL: product(
// CHECK:         load_vector<8>(x_0 + {{.*}}(lane_0 * 8)
// CHECK:         load_vector<8>(w_0 + {{.*}}(lane_0 * 8)
// CHECK:         mma_sync(
// CHECK-NOT:     __shfl
// CHECK-LABEL: product_finish(
sched.kernel @product(%x: bf16[m, k], %w: bf16[n, k], %y: f32[m, n]) over [i = m, j = n, r = k] {
  %a = sched.load %x at i*k + r : bf16
  %b = sched.load %w at j*k + r : bf16
  %wide_a = fusion.cast %a : f32
  %wide_b = fusion.cast %b : f32
  %term = fusion.mul %wide_a, %wide_b : f32
  %sum = sched.reduce sum %term over [r] : f32
  sched.store %sum, %y at i*n + j
  sched.split i by 2 into [pairs, pair]
  sched.split pairs by 4 into [i_tiles, lane]
  sched.split j by 8 into [eights, quad]
  sched.split eights by 2 into [j_tiles, half]
  sched.split r by 8 into [vectors, element]
  sched.split vectors by 4 into [steps, depth]
  sched.split steps by 2 into [rounds, warp]
  sched.split rounds by 2 into [turn, part]
  sched.loops [part: grid, i_tiles: grid, j_tiles: grid, warp: thread, quad: thread, lane: thread, turn: serial, half: unroll, pair: unroll, depth: unroll, element: vector]
  sched.mma %sum depth depth columns [lane, pair]
}

// The scores stay with the lanes that got them, so the maximum takes shuffles, and the second
// product none. A block that is not needed loads no key.
// CHECK-LABEL: two_products(
// CHECK:         = seen_0[
// CHECK:         if (
// CHECK:           load_vector<8>(keys_0
// CHECK:           mma_sync(
// CHECK:           __shfl
// CHECK:           mma_sync(
// CHECK-NOT:       __shfl
// CHECK:         store_vector(z_0
sched.kernel @two_products(%q: bf16[3, 64], %keys: bf16[2, 30, 64], %seen: i1[2], %z: f32[2, 3, 64]) over [b = 2, i = 3, r = 30, d = 64] {
  %a = sched.load %q at 64*i + d : bf16
  %b = sched.load %keys at 1920*b + 64*r + d : bf16
  %query = fusion.cast %a : f32
  %key = fusion.cast %b : f32
  %term = fusion.mul %query, %key : f32
  %score = sched.reduce sum %term over [d] nested : f32
  %top = sched.reduce max %score over [r] : f32
  %is_top = fusion.eq %score, %top : i1
  %one_hot = fusion.cast %is_top : bf16
  %weight = fusion.cast %one_hot : f32
  %weighted = fusion.mul %weight, %key : f32
  %best = sched.reduce sum %weighted over [r] : f32
  %is_seen = sched.load %seen at b : i1
  %zero = fusion.constant 0.0 : f32
  %result = fusion.where %is_seen, %best, %zero : f32
  sched.store %result, %z at 192*b + 64*i + d
  sched.bound i to 8
  sched.split r by 2 into [r_pairs, r_pair]
  sched.split r_pairs by 4 into [r_eights, r_four]
  sched.split r_eights by 2 into [warp, step]
  sched.split d by 8 into [vectors, element]
  sched.split vectors by 4 into [pair, lane]
  sched.loops [b: grid, warp: thread, i: thread, lane: thread, step: unroll, r_four: unroll, r_pair: unroll, pair: unroll, element: vector]
  sched.mma %score depth lane columns [r_four, r_pair]
  sched.mma %best depth r_four columns [lane, pair]
  sched.skip_unless %is_seen
}
