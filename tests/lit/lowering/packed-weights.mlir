// Each byte of the weights holds two values, so the other factor is read at `2*r + half`.
// RUN: fuser-opt %s -p lower-to-gpu -t 'cuda{prelude=false}' | filecheck %s
// RUN: fuser-run %s --check

// The first blocks prefetch their weights before they wait.
// CHECK:      if (i_0 < 2) {
// CHECK-NEXT:   prefetch(w_0
// CHECK:      grid_dependency_wait();

// The two loops together move along the factor, which therefore gets whole vectors.
// CHECK:      load_vector<4>(x_0
// CHECK-NOT:  x_0[
fusion.func @main(%x: f32[256], %w: u8[4, 128]) -> (f32[4]) {
  %y = fusion.alloc : f32[4]
  sched.launch @packed %x, %w, %y
  fusion.return %y
}

sched.kernel @packed(%x: f32[256], %w: u8[4, 128], %y: f32[4]) over [half = 2, i = 4, r = 128] {
  %a = sched.load %x at 2*r + half : f32
  %byte = sched.load %w at 128*i + r : u8
  %bits = sched.index 4*half : i64
  %shift = fusion.cast %bits : u8
  %level = fusion.bitwise_right_shift %byte, %shift : u8
  %b = fusion.cast %level : f32
  %term = fusion.mul %a, %b : f32
  %sum = sched.reduce sum %term over [half, r] : f32
  sched.store %sum, %y at i
  sched.split r by 4 into [thread, element]
  sched.loops [i: grid, thread: thread, half: unroll, element: vector]
  sched.start_early
  sched.fetch_early %byte blocks 2
}
