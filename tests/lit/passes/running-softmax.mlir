// RUN: fuser-opt %s -p running-softmax | filecheck %s

// The row is too long to hold, so a walk along it is a read from memory.
// CHECK-LABEL: @long_rows
// CHECK:         %[[TOP:.*]], %[[SUM:.*]] = sched.reduce softmax %v over [r]
// CHECK-NOT:     sched.reduce
// CHECK:         fusion.sub %v, %[[TOP]]
// CHECK:         fusion.div %e, %[[SUM]]
sched.kernel @long_rows(%x: f32[64, 8000000], %y: f32[64, 8000000]) over [i = 64, r = 8000000] {
  %v = sched.load %x at 8000000*i + r : f32
  %top = sched.reduce max %v over [r] : f32
  %d = fusion.sub %v, %top : f32
  %e = fusion.exp %d : f32
  %sum = sched.reduce sum %e over [r] : f32
  %p = fusion.div %e, %sum : f32
  sched.store %p, %y at 8000000*i + r
}

// CHECK-LABEL: @short_rows
// CHECK:         sched.reduce max
// CHECK:         sched.reduce sum
sched.kernel @short_rows(%x: f32[4096, 256], %y: f32[4096, 256]) over [i = 4096, r = 256] {
  %v = sched.load %x at 256*i + r : f32
  %top = sched.reduce max %v over [r] : f32
  %d = fusion.sub %v, %top : f32
  %e = fusion.exp %d : f32
  %sum = sched.reduce sum %e over [r] : f32
  %p = fusion.div %e, %sum : f32
  sched.store %p, %y at 256*i + r
}

// CHECK-LABEL: @maximum_of_something_else
// CHECK:         sched.reduce max
// CHECK:         sched.reduce sum
sched.kernel @maximum_of_something_else(%x: f32[64, 8000000], %y: f32[64]) over [i = 64, r = 8000000] {
  %v = sched.load %x at 8000000*i + r : f32
  %size = fusion.abs %v : f32
  %top = sched.reduce max %size over [r] : f32
  %d = fusion.sub %v, %top : f32
  %e = fusion.exp %d : f32
  %sum = sched.reduce sum %e over [r] : f32
  sched.store %sum, %y at i
}
