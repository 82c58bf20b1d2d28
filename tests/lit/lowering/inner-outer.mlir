// A block loops over rows. It sums each row, and carries the sums of the columns to the end.
// RUN: fuser-opt %s -p lower-to-gpu -t 'cuda{prelude=false}' | filecheck %s

// CHECK:      {{^  float}} [[COLUMNS:sum_[0-9]+]][4];
// CHECK:      {{^  for}} (Index [[I:i_[0-9]+]] = 0; [[I]] < 100; ++[[I]]) {
// CHECK:        load_vector<4>(x_0
// CHECK-NOT:    load_vector
// CHECK:        __shfl_xor_sync
// CHECK:        rows_0[[[I]]] =
// CHECK:      {{^  }}}
// CHECK:      store_vector(columns_0
sched.kernel @both_ways(%x: f32[100, 128], %rows: f32[100], %columns: f32[128]) over [i = 100, r = 128] {
  %v = sched.load %x at 128*i + r : f32
  %row = sched.reduce sum %v over [r] : f32
  %column = sched.reduce sum %v over [i] carried : f32
  sched.store %row, %rows at i
  sched.store %column, %columns at r
  sched.split r by 4 into [t, lane]
  sched.loops [i: serial, t: thread, lane: vector]
}
