// RUN: fuser-opt %s -p welford-to-two-passes | filecheck %s

// CHECK-LABEL: @held_row
// CHECK:         %[[SUM:.*]] = sched.reduce sum %v over [r]
// CHECK-NEXT:    %mean = fusion.div %[[SUM]]
// CHECK-NEXT:    %[[D:.*]] = fusion.sub %v, %mean
// CHECK-NEXT:    %[[SQUARE:.*]] = fusion.mul %[[D]], %[[D]]
// CHECK-NEXT:    %m2 = sched.reduce sum %[[SQUARE]] over [r]
sched.kernel @held_row(%x: f32[4096, 256], %y: f32[4096, 256]) over [i = 4096, r = 256] {
  %v = sched.load %x at 256*i + r : f32
  %mean, %m2 = sched.reduce welford %v over [r] : f32, f32
  %scaled = fusion.div %v, %m2 : f32
  sched.store %scaled, %y at 256*i + r
}

// A second pass would be a second read.
// CHECK-LABEL: @row_too_long
// CHECK:         sched.reduce welford
sched.kernel @row_too_long(%x: f32[64, 8000000], %y: f32[64, 8000000]) over [i = 64, r = 8000000] {
  %v = sched.load %x at 8000000*i + r : f32
  %mean, %m2 = sched.reduce welford %v over [r] : f32, f32
  %scaled = fusion.div %v, %m2 : f32
  sched.store %scaled, %y at 8000000*i + r
}
