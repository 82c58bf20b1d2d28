// RUN: not fuser-opt %s --split-input-file -p fusion-to-gpu --stop-after schedule 2>%t | filecheck %s
// RUN: filecheck %s --check-prefix ERROR <%t

// CHECK-NOT: sched.params
// CHECK-LABEL: sched.kernel @segment0
// CHECK:      sched.split r by 2 into [r_vecs, r_vector]
// CHECK-NEXT: sched.split r_vecs by 32 into [r_trips, r_thread]
// CHECK-NEXT: sched.bound r_trips to 16
sched.params @segment0 set [inner_threads = 32, pack = 2]
fusion.func @edited(%x: f32[8, 1024]) -> (f32[8]) {
  %s = fusion.sum %x dims [1] : f32[8]
  fusion.return %s
}

// -----

// ERROR: error: bad settings for @segment0: keep means nothing for this pointwise kernel
sched.params @segment0 set [keep = shared]
fusion.func @unfit(%x: f32[64]) -> (f32[64]) {
  %y = fusion.neg %x : f32[64]
  fusion.return %y
}

// -----

// ERROR: error: sched.params names @segment1, but the kernels without a schedule are: @segment0
sched.params @segment1 set [pack = 2]
fusion.func @misnamed(%x: f32[64]) -> (f32[64]) {
  %y = fusion.neg %x : f32[64]
  fusion.return %y
}

// -----

// ERROR: error: sched.params: unknown setting speed
sched.params @segment0 set [speed = 11]
