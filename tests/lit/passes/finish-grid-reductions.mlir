// RUN: fuser-opt %s --split-input-file -p finish-grid-reductions | filecheck %s

// CHECK-LABEL: @across_blocks
// CHECK:         %[[PARTIALS:.*]] = fusion.alloc : f32[32]
// CHECK-NEXT:    sched.launch @norm %x, %y, %[[PARTIALS]]
// CHECK-NEXT:    sched.launch @norm_finish %[[PARTIALS]], %y
// CHECK-LABEL: sched.kernel @norm(
// CHECK:         %[[STATE:.*]] = sched.reduce sum %v over [r] partial
// CHECK-NEXT:    sched.store %[[STATE]], %partials at blocks
// CHECK-NOT:     fusion.sqrt
// CHECK-LABEL: sched.kernel @norm_finish(
// CHECK:         sched.reduce sum %{{.*}} resumes
// CHECK-NEXT:    fusion.sqrt
// CHECK:         sched.loops
fusion.func @across_blocks(%x: f32[4096]) -> (f32) {
  %y = fusion.alloc : f32
  sched.launch @norm %x, %y
  fusion.return %y
}
sched.kernel @norm(%x: f32[4096], %y: f32) over [r = 4096] {
  %v = sched.load %x at r : f32
  %sum = sched.reduce sum %v over [r] : f32
  %root = fusion.sqrt %sum : f32
  sched.store %root, %y at 0
  sched.split r by 128 into [blocks, t]
  sched.loops [blocks: grid, t: thread]
}

// -----
// CHECK-LABEL: @within_blocks
// CHECK-NOT:     partial
// CHECK-NOT:     _finish
fusion.func @within_blocks(%x: f32[32, 128]) -> (f32[32]) {
  %y = fusion.alloc : f32[32]
  sched.launch @rows %x, %y
  fusion.return %y
}
sched.kernel @rows(%x: f32[32, 128], %y: f32[32]) over [i = 32, r = 128] {
  %v = sched.load %x at 128*i + r : f32
  %sum = sched.reduce sum %v over [r] : f32
  sched.store %sum, %y at i
  sched.loops [i: grid, r: thread]
}
