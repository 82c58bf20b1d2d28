// RUN: fuser-opt %s | filecheck %s
// Format version 1 had four ops for what sched.place says. They parse in both syntaxes.

// CHECK:      sched.place %v in registers for row
// CHECK-NEXT: sched.place %d in shared for iteration
// CHECK-NEXT: sched.place %y in shared{{$}}
sched.kernel @rows(%x: f32[m, 32], %y: f32[m, 32]) over [i = m, r = 32] {
  %v = sched.load %x at i*32 + r : f32
  %s = sched.reduce sum %v over [r] : f32
  %d = fusion.sub %v, %s : f32
  sched.store %d, %y at i*32 + r
  sched.loops [i: grid, r: thread]
  sched.keep %v in registers
  sched.stage %d
  sched.buffer %y
}

// CHECK:      sched.place %v in shared for iteration by [j: thread, i: thread]
// CHECK-NEXT: sched.place %w in shared for iteration by [j: thread, i: thread]
sched.kernel @transpose(%x: f32[8, 8], %y: f32[8, 8]) over [i = 8, j = 8] {
  %v = sched.load %x at j*8 + i : f32
  %w = fusion.neg %v : f32
  sched.store %w, %y at i*8 + j
  sched.loops [i: thread, j: thread]
  sched.exchange %v loops [j: thread, i: thread]
  "sched.exchange"(%w) <{loops = #sched.loops<[j: thread, i: thread]>}> : (!fusion.tensor<f32>) -> ()
}
