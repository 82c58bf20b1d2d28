// RUN: fuser-opt %s -p merge-products | filecheck %s

// Products that are added share their accumulators, even if one is scaled.
// CHECK-LABEL: @added
// CHECK:      %q = sched.contract %c, %d over [s = 16]
// CHECK:      %scaled = fusion.mul %q, %two
// CHECK-NEXT: %[[P:.*]] = sched.contract %a, %b, %scaled over [r = 64]
// CHECK-NEXT: %[[SUM:.*]] = fusion.add %[[P]], %bias
// CHECK-NEXT: sched.store %[[SUM]]
sched.kernel @added(%x: bf16[8, 64], %w: bf16[8, 64], %z: f32[8], %y: f32[8, 8]) over [i = 8, j = 8] {
  %a = sched.load %x at i*64 + r : bf16
  %b = sched.load %w at j*64 + r : bf16
  %p = sched.contract %a, %b over [r = 64] : f32
  %bias = sched.load %z at j : f32
  %linear = fusion.add %p, %bias : f32
  %c = sched.load %x at i*64 + s : bf16
  %d = sched.load %w at j*64 + s : bf16
  %q = sched.contract %c, %d over [s = 16] : f32
  %two = fusion.constant 2.0 : f32
  %scaled = fusion.mul %q, %two : f32
  %sum = fusion.add %linear, %scaled : f32
  sched.store %sum, %y at i*8 + j
}

// Products with a factor in common share its load.
// CHECK-LABEL: @gated
// CHECK:      %p = sched.contract %a, %b over [r = 64]
// CHECK-NEXT: %d = sched.load %v at 64*j + r
// CHECK-NEXT: %q = sched.contract %a, %d over [r = 64]
sched.kernel @gated(%x: bf16[8, 64], %w: bf16[8, 64], %v: bf16[8, 64], %y: f32[8, 8]) over [i = 8, j = 8] {
  %a = sched.load %x at i*64 + r : bf16
  %b = sched.load %w at j*64 + r : bf16
  %p = sched.contract %a, %b over [r = 64] : f32
  %gate = fusion.silu %p : f32
  %c = sched.load %x at i*64 + s : bf16
  %d = sched.load %v at j*64 + s : bf16
  %q = sched.contract %c, %d over [s = 64] : f32
  %both = fusion.mul %gate, %q : f32
  sched.store %both, %y at i*8 + j
}

// A rounding between the product and the sum stays.
// CHECK-LABEL: @rounded
// CHECK:      %p = sched.contract %a, %b over [r = 64]
// CHECK:      %q = sched.contract %c, %d over [s = 32]
sched.kernel @rounded(%x: bf16[8, 64], %w: bf16[8, 64], %y: bf16[8, 8]) over [i = 8, j = 8] {
  %a = sched.load %x at i*64 + r : bf16
  %b = sched.load %w at j*64 + r : bf16
  %p = sched.contract %a, %b over [r = 64] : f32
  %c = sched.load %x at i*64 + s : bf16
  %d = sched.load %w at j*64 + s : bf16
  %q = sched.contract %c, %d over [s = 32] : f32
  %first = fusion.cast %p : bf16
  %second = fusion.cast %q : bf16
  %sum = fusion.add %first, %second : bf16
  sched.store %sum, %y at i*8 + j
}
