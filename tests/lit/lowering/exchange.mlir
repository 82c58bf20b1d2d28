// A transpose reads along one axis and writes along the other, both in packs.
// RUN: fuser-opt %s -p lower-to-gpu | filecheck %s

// CHECK:      %[[TILE:.*]] = cuda.shared 0
// CHECK:      vector.load %x[%{{.*}}] : memref<?xf32>, vector<4xf32>
// CHECK:      store %{{.*}}, %[[TILE]][
// CHECK:      "gpu.barrier"
// CHECK:      load %[[TILE]][
// CHECK:      vector.store %{{.*}}, %y[%{{.*}}] : memref<?xf32>, vector<4xf32>
// CHECK-NOT:  "gpu.barrier"
// CHECK:      cuda.threads = 64
sched.kernel @transpose(%x: f32[16, 16], %y: f32[16, 16]) over [i = 16, j = 16] {
  %v = sched.load %x at i + 16*j : f32
  sched.store %v, %y at 16*i + j
  sched.split i by 4 into [i_packs, i_lane]
  sched.split j by 4 into [j_packs, j_lane]
  sched.loops [i_packs: thread, i_lane: thread, j_packs: thread, j_lane: vector]
  sched.place %v in shared for iteration by [j_packs: thread, j_lane: thread, i_packs: thread, i_lane: vector]
}
