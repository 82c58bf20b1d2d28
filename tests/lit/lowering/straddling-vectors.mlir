// RUN: fuser-opt %s -p lower-to-gpu -t 'cuda{prelude=false}' | filecheck %s

// A pack of 4 lies in at most two rows of 49, so their scales are loaded before its elements.
// CHECK:      load_vector<4>(x_0 +
// CHECK:      = scale_0[
// CHECK:      = scale_0[
// CHECK:      for (Index lane_0 = 0; lane_0 < 4;
// CHECK-NOT:    scale_0
// CHECK:        < 49
// CHECK-NOT:    scale_0
// CHECK:      store_vector(y_0 +
fusion.func @main(%x: f32[8, 49], %scale: f32[8]) -> (f32[8, 49]) {
  %y = fusion.alloc : f32[8, 49]
  sched.launch @scaled %x, %scale, %y
  fusion.return %y
}
sched.kernel @scaled(%x: f32[8, 49], %scale: f32[8], %y: f32[8, 49]) over [i = 8, j = 49] {
  %v = sched.load %x at 49*i + j : f32
  %s = sched.load %scale at i : f32
  %w = fusion.mul %v, %s : f32
  sched.store %w, %y at 49*i + j
  sched.merge [i, j] into ij
  sched.split ij by 4 into [packs, lane]
  sched.loops [packs: thread, lane: vector]
}
