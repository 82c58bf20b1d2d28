// RUN: fuser-opt %s -p start-grid-scans | filecheck %s
// RUN: fuser-run %s --check

// CHECK: sched.launch @sums_totals %x, %[[TOTALS:.*]]
// CHECK-NEXT: sched.launch @sums_starts %[[TOTALS]], %[[STARTS:.*]]
// CHECK-NEXT: sched.launch @sums %x, %y, %[[STARTS]]
fusion.func @main(%x: f32[1000]) -> (f32[1000]) {
  %y = fusion.alloc : f32[1000]
  sched.launch @sums %x, %y
  fusion.return %y
}

// CHECK-LABEL: sched.kernel @sums_totals
// CHECK: sched.reduce sum %v over [r] partial
// CHECK-LABEL: sched.kernel @sums_starts
// CHECK: sched.scan sum {{.*}} over [r] reverse exclusive
// CHECK-LABEL: sched.kernel @sums(
// CHECK: %[[START:.*]] = sched.load %starts at block
// CHECK-NEXT: sched.scan sum %v, %[[START]] over [r] reverse
sched.kernel @sums(%x: f32[1000], %y: f32[1000]) over [r = 1000] {
  %v = sched.load %x at r : f32
  %p = sched.scan sum %v over [r] reverse : f32
  sched.store %p, %y at r
  sched.split r by 64 into [block, lane]
  sched.loops [block: grid, lane: thread]
}
