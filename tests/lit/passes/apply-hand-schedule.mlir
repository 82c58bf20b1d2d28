// A graph's schedule becomes its kernel's, fitted to the hints.
// RUN: fuser-opt %s --split-input-file -p concretize,apply-hand-schedule | filecheck %s

// A thread loop gets its extent under guards, and a row that two walks need is kept.
// CHECK:      fusion.guard n >= 100
// CHECK-NEXT: fusion.guard n <= 100
// CHECK:      sched.launch @segment0 %x
// CHECK:      sched.kernel @segment0{{.*}} over [i = m, r = n] scheduler user
// CHECK:        [[X:%\w+]] = sched.load %x
// CHECK:        sched.bound r to 100
// CHECK-NEXT:   sched.loops [i: grid, r: thread]
// CHECK-NEXT:   sched.place [[X]] in shared for row
fusion.hint [m = 8, n = 100]
fusion.func @centered(%x: f32[m, n]) -> (f32[m, n]) {
  %s = fusion.sum %x dims [1] : f32[m]
  %b = fusion.broadcast %s dims [0] : f32[m, expanded n]
  %y = fusion.sub %x, %b : f32[m, n]
  sched.space %x over [row, column]
  sched.loops [row: grid, column: thread]
  sched.place %x in shared for row
  fusion.return %y
}

// -----
// An axis of size 1 leaves its merge, and a value that one walk needs is copied to shared memory.
// CHECK:      sched.kernel @segment0{{.*}} over [i = m] scheduler user
// CHECK:        [[X:%\w+]] = sched.load %x
// CHECK-NOT:    sched.merge
// CHECK:        sched.split i by 32 into [turn, lane]
// CHECK-NEXT:   sched.loops [lane: thread, turn: serial]
// CHECK-NEXT:   sched.place [[X]] in shared for iteration
fusion.hint [m = 100, n = 1]
fusion.func @negated(%x: f32[m, n]) -> (f32[m, n]) {
  %y = fusion.neg %x : f32[m, n]
  sched.space %y over [a, b]
  sched.merge [a, b] into ab
  sched.split ab by 32 into [turn, lane]
  sched.loops [lane: thread, turn: serial]
  sched.place %x in shared for row
  fusion.return %y
}

// -----
// A graph without a schedule is left alone.
// CHECK:      fusion.func @plain
// CHECK-NEXT:   fusion.neg
// CHECK-NOT:  sched.kernel
fusion.func @plain(%x: f32[4]) -> (f32[4]) {
  %y = fusion.neg %x : f32[4]
  fusion.return %y
}
