// RUN: fuser-opt %s -p lower-to-gpu -t 'cuda{prelude=false}' | filecheck %s

// Each turn loads its row and sends for the next, if there is one, before the threads combine.
// CHECK:      for (Index [[ROW:i_[0-9]+]] = 0;
// CHECK:        load_vector<4>(
// CHECK:        if ([[ROW]] <
// CHECK-NEXT:     prefetch(x_0 + ((128 + ([[ROW]] * 128))
// CHECK:        __shfl_xor_sync
fusion.hint [m = 1000]
fusion.func @main(%x: f32[m, 128]) -> (f32[m]) {
  %y = fusion.alloc : f32[m]
  sched.launch @rows %x, %y
  fusion.return %y
}
sched.kernel @rows(%x: f32[m, 128], %y: f32[m]) over [i = m, r = 128] {
  %v = sched.load %x at 128*i + r : f32
  %s = sched.reduce sum %v over [r] : f32
  sched.store %s, %y at i
  sched.split r by 4 into [r_thread, r_vector]
  sched.loops [r_thread: thread, i: serial, r_vector: vector]
  sched.prefetch
}
