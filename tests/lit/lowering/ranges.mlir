// RUN: fuser-opt %s -p lower-to-gpu -t 'cuda{prelude=false}' | filecheck %s
// RUN: fuser-run %s --check --device cpu
// RUN: sed 's/i_lane: thread/i_lane: unroll/' %s | not fuser-opt 2>&1 | filecheck %s --check-prefix LOOP
// RUN: sed 's/sched.store %%sum/sched.store %%v/' %s | not fuser-opt 2>&1 | filecheck %s --check-prefix OPEN

fusion.func @main(%x: f32[40, 8]) -> (f32[40, 8]) {
  %y = fusion.alloc : f32[40, 8]
  sched.launch @suffix_sums %x, %y
  fusion.return %y
}

// The loads of four positions come before their sums.
// CHECK:     #pragma unroll 1
// CHECK:     step{{.*}} < 4
// CHECK:     load_vector<4>(x
// CHECK:     step{{.*}} < 4
// CHECK:     sum{{.*}} = {{.*}} +
// LOOP:      a range varies along loop i_lane, so it cannot be bound to unroll
// OPEN:      sched.store cannot vary along a range
sched.kernel @suffix_sums(%x: f32[40, 8], %y: f32[40, 8]) over [i = 40, j = 8] {
  %start = sched.index i : i64
  %end = sched.index 40 : i64
  %position = sched.range %start, %end : i64
  sched.subscript %position named g below 40
  %v = sched.load %x at g*8 + j : f32
  %zero = fusion.constant 0.0 : f32
  %sum = sched.reduce_range sum %zero, %v, %position : f32
  sched.store %sum, %y at i*8 + j
  sched.split i by 16 into [i_block, i_lane]
  sched.split j by 4 into [j_lane, j_vector]
  sched.loops [i_block: grid, i_lane: thread, j_lane: thread, j_vector: vector]
  sched.unroll_ranges 4
}
