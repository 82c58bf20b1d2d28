// RUN: fuser-opt %s -p simplify-chains | filecheck %s

// A comparison of positions becomes a condition, and the scale moves into the softmax.
// CHECK-LABEL: @window
// CHECK:      %[[SEEN:.*]] = sched.holds [i <= r + 99]
// CHECK:      %[[MASKED:.*]] = fusion.where %[[SEEN]], %s, %hidden
// CHECK:      sched.softmax %[[MASKED]] scale 0.125
sched.kernel @window(%x: bf16[256, 64], %y: bf16[256, 64]) over [i = 256, e = 64] {
  %q = sched.load %x at 64*i + d : bf16
  %k = sched.load %x at 64*r + d : bf16
  %s = sched.contract %q, %k over [d = 64] : f32
  %eight = fusion.constant 8.0 : f32
  %scaled = fusion.div %s, %eight : f32
  %query = sched.index i : i64
  %key = sched.index r : i64
  %gap = fusion.sub %query, %key : i64
  %width = fusion.constant 100 : i64
  %is_seen = fusion.lt %gap, %width : i1
  %hidden = fusion.constant -inf : f32
  %masked = fusion.where %is_seen, %scaled, %hidden : f32
  %top, %total = sched.softmax %masked over [r = 256] : f32, f32
  %shifted = fusion.sub %masked, %top : f32
  %p = fusion.exp %shifted : f32
  %w = fusion.cast %p : bf16
  %v = sched.load %x at 64*r + e : bf16
  %sum = sched.contract %w, %v over [r = 256] : f32
  %o = fusion.div %sum, %total : f32
  %rounded = fusion.cast %o : bf16
  sched.store %rounded, %y at 64*i + e
}

// A bias from memory may be huge, so the softmax must subtract before it scales.
// CHECK-LABEL: @biased
// CHECK:      sched.softmax %biased over
sched.kernel @biased(%x: bf16[256, 64], %b: f32[256], %y: f32[256, 64]) over [i = 256, e = 64] {
  %q = sched.load %x at 64*i + d : bf16
  %k = sched.load %x at 64*r + d : bf16
  %s = sched.contract %q, %k over [d = 64] : f32
  %bias = sched.load %b at r : f32
  %biased = fusion.add %s, %bias : f32
  %top, %total = sched.softmax %biased over [r = 256] : f32, f32
  %shifted = fusion.sub %biased, %top : f32
  %p = fusion.exp %shifted : f32
  %w = fusion.cast %p : bf16
  %v = sched.load %x at 64*r + e : bf16
  %sum = sched.contract %w, %v over [r = 256] : f32
  sched.store %sum, %y at 64*i + e
}

// Without a softmax, the sum is scaled in place of each weight.
// CHECK-LABEL: @scaled
// CHECK:      %w = fusion.cast %s : bf16
// CHECK:      %sum = sched.contract %w, %v
// CHECK:      fusion.mul %sum
sched.kernel @scaled(%x: bf16[256, 64], %y: f32[256, 64]) over [i = 256, e = 64] {
  %q = sched.load %x at 64*i + d : bf16
  %k = sched.load %x at 64*r + d : bf16
  %s = sched.contract %q, %k over [d = 64] : f32
  %half = fusion.constant 0.5 : f32
  %scaled = fusion.mul %half, %s : f32
  %w = fusion.cast %scaled : bf16
  %v = sched.load %x at 64*r + e : bf16
  %sum = sched.contract %w, %v over [r = 256] : f32
  sched.store %sum, %y at 64*i + e
}
