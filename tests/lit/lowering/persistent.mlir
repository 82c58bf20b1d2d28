// Where a row waits between the stage that sums it and the stage that divides it.
// RUN: fuser-opt %s -p lower-to-gpu | filecheck %s

// It stays packed in its storage type.
// CHECK:      %[[HELD:.*]] = memref.alloca() : memref<2xvector<8xbf16>>
// CHECK:      vector.load %x[
// CHECK-NOT:  vector.load %x[
// CHECK:      cuda.keep_packed %[[HELD]]
// CHECK-NOT:  vector.load %x[
// CHECK:      sym_name = "registers"
sched.kernel @registers(%x: bf16[512], %y: f32[512]) over [r = 512] {
  %v = sched.load %x at r : bf16
  %wide = fusion.cast %v : f32
  %sum = sched.reduce sum %wide over [r] : f32
  %p = fusion.div %wide, %sum : f32
  sched.store %p, %y at r
  sched.split r by 8 into [packs, lane]
  sched.split packs by 32 into [turns, t]
  sched.loops [t: thread, turns: unroll, lane: vector]
  sched.place %v in registers for row
}

// CHECK:      %[[HELD:.*]] = cuda.shared 0 : memref<64xvector<8xbf16>
// CHECK:      cuda.async_copy %x[%{{.*}}] to %[[HELD]][
// CHECK:      cuda.async_wait
// CHECK-NOT:  vector.load %x[
// CHECK:      sym_name = "shared"
sched.kernel @shared(%x: bf16[512], %y: f32[512]) over [r = 512] {
  %v = sched.load %x at r : bf16
  %wide = fusion.cast %v : f32
  %sum = sched.reduce sum %wide over [r] : f32
  %p = fusion.div %wide, %sum : f32
  sched.store %p, %y at r
  sched.split r by 8 into [packs, lane]
  sched.split packs by 32 into [turns, t]
  sched.loops [t: thread, turns: unroll, lane: vector]
  sched.place %v in shared for row
}

// CHECK:      vector.load %x[
// CHECK:      cuda.shuffle
// CHECK:      vector.load %x[
// CHECK:      sym_name = "nowhere"
sched.kernel @nowhere(%x: bf16[512], %y: f32[512]) over [r = 512] {
  %v = sched.load %x at r : bf16
  %wide = fusion.cast %v : f32
  %sum = sched.reduce sum %wide over [r] : f32
  %p = fusion.div %wide, %sum : f32
  sched.store %p, %y at r
  sched.split r by 8 into [packs, lane]
  sched.split packs by 32 into [turns, t]
  sched.loops [t: thread, turns: serial, lane: vector]
}
