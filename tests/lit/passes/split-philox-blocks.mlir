// RUN: fuser-opt %s -p split-philox-blocks | filecheck %s

// CHECK-LABEL: sched.kernel @draw
// CHECK:         %[[BLOCK:.*]] = sched.index i/4
// CHECK-NEXT:    %[[WORD:.*]] = sched.index i mod 4
// CHECK:         %[[START:.*]] = fusion.bitwise_left_shift %[[BLOCK]]
// CHECK-NEXT:    %[[PLACE:.*]] = fusion.bitwise_or %[[START]], %[[WORD]]
// CHECK-NEXT:    %first = fusion.philox %seed, %seed, %[[PLACE]]
// A position that is computed from data stays whole.
// CHECK-NEXT:    fusion.philox %seed, %seed, %first
fusion.func @main() -> (i64[64]) {
  %y = fusion.alloc : i64[64]
  sched.launch @draw %y
  fusion.return %y
}

sched.kernel @draw(%y: i64[64]) over [i = 64] {
  %seed = fusion.constant 7 : i64
  %i = sched.index i : i64
  %first = fusion.philox %seed, %seed, %i : i64
  %second = fusion.philox %seed, %seed, %first : i64
  sched.store %second, %y at i
}
