// Odd rows get aligned packs and single elements at their ends. The bias is in another phase in
// each row, so it is read by shifted loads.
// RUN: fuser-opt %s -p lower-to-gpu | filecheck %s

// CHECK-DAG:  vector.load %x[%{{.*}}] : memref<?xf32>, vector<4xf32>
// CHECK-DAG:  cuda.shifted_load %bias[
// CHECK:      vector.store %{{.*}}, %y[%{{.*}}] : memref<?xf32>, vector<4xf32>
// CHECK:      memref.load %x[
// CHECK:      memref.load %bias[
// CHECK:      memref.store %{{.*}}, %y[
sched.kernel @odd_rows(%x: f32[6, 509], %bias: f32[509], %y: f32[6, 509]) over [i = 6, j = 509] {
  %v = sched.load %x at 509*i + j : f32
  %b = sched.load %bias at j : f32
  %sum = fusion.add %v, %b : f32
  sched.store %sum, %y at 509*i + j
  sched.peel j by 4 phase 509*i into [packs, lane]
  sched.bound packs to 128
  sched.loops [i: grid, packs: thread, lane: vector]
}
