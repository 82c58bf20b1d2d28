// The hardware's quick exp serves only values that are rounded to 16 bits anyway.
// RUN: fuser-opt %s -p lower-to-gpu | filecheck %s
// RUN: fuser-opt %s -p 'lower-to-gpu{exact=true}' | filecheck %s --check-prefix EXACT

// EXACT-NOT: afn
// EXACT:     math.exp %{{\w+}} : f32
// EXACT:     math.exp %{{\w+}} : f32

// CHECK:     math.exp %{{\w+}} fastmath<afn> : f32
sched.kernel @narrow(%x: f32, %y: bf16) over [] {
  %v = sched.load %x at 0 : f32
  %e = fusion.exp %v : f32
  %narrow = fusion.cast %e : bf16
  sched.store %narrow, %y at 0
}

// CHECK:     math.exp %{{\w+}} : f32
sched.kernel @narrow_and_wide(%x: f32, %y: bf16, %z: f32) over [] {
  %v = sched.load %x at 0 : f32
  %e = fusion.exp %v : f32
  %narrow = fusion.cast %e : bf16
  sched.store %narrow, %y at 0
  sched.store %e, %z at 0
}
