// The factors are tuned from time to time, so only the structure of each schedule is checked.
// RUN: fuser-opt %s -p schedule | filecheck %s

// CHECK: @elementwise({{.*}} scheduler pointwise {
// CHECK:   sched.loops [{{\w+}}: grid, {{\w+}}: thread, {{.*}}: vector]
sched.kernel @elementwise(%x: f32[4194304], %y: f32[4194304]) over [i = 4194304] {
  %v = sched.load %x at i : f32
  sched.store %v, %y at i
}

// CHECK: @crossing({{.*}} scheduler transpose {
// CHECK:   sched.place %v in shared for iteration by
sched.kernel @crossing(%x: f32[2048, 2048], %y: f32[2048, 2048]) over [i = 2048, j = 2048] {
  %v = sched.load %x at i + 2048*j : f32
  sched.store %v, %y at 2048*i + j
}

// CHECK: @row_sums({{.*}} scheduler inner_reduction {
// CHECK:   sched.loops [i{{\w*}}: grid, {{.*}}r{{\w*}}: thread, {{.*}}r{{\w*}}: vector]
// CHECK-NOT: sched.place
sched.kernel @row_sums(%x: f32[8192, 1024], %y: f32[8192]) over [i = 8192, r = 1024] {
  %v = sched.load %x at 1024*i + r : f32
  %sum = sched.reduce sum %v over [r] : f32
  sched.store %sum, %y at i
}

// CHECK: @odd_row_sums({{.*}} scheduler inner_reduction {
// CHECK:   sched.peel r by 4
sched.kernel @odd_row_sums(%x: f32[8192, 4099], %y: f32[8192]) over [i = 8192, r = 4099] {
  %v = sched.load %x at 4099*i + r : f32
  %sum = sched.reduce sum %v over [r] : f32
  sched.store %sum, %y at i
}

// The columns alone do not fill the device, so the rows are spread over the grid too.
// CHECK: @column_sums({{.*}} scheduler outer_reduction {
// CHECK:   sched.loops [{{.*}}r{{\w*}}: grid, {{.*}}i{{\w*}}: vector]
sched.kernel @column_sums(%x: f32[65536, 1024], %y: f32[1024]) over [r = 65536, i = 1024] {
  %v = sched.load %x at 1024*r + i : f32
  %sum = sched.reduce sum %v over [r] : f32
  sched.store %sum, %y at i
}

// CHECK: @normalize({{.*}} scheduler inner_persistent {
// CHECK:   sched.place %v in {{[a-z]+}} for row
sched.kernel @normalize(%x: f32[8192, 1024], %y: f32[8192, 1024]) over [i = 8192, r = 1024] {
  %v = sched.load %x at 1024*i + r : f32
  %sum = sched.reduce sum %v over [r] : f32
  %p = fusion.div %v, %sum : f32
  sched.store %p, %y at 1024*i + r
}

// CHECK: @normalize_wide({{.*}} scheduler inner_persistent {
// CHECK:   sched.loops [{{.*}}r{{\w*}}: cluster
sched.kernel @normalize_wide(%x: f32[512, 131072], %y: f32[512, 131072]) over [i = 512, r = 131072] {
  %v = sched.load %x at 131072*i + r : f32
  %sum = sched.reduce sum %v over [r] : f32
  %p = fusion.div %v, %sum : f32
  sched.store %p, %y at 131072*i + r
}

// CHECK: @normalize_huge({{.*}} scheduler inner_reread {
// CHECK:   sched.loops [{{.*}}r{{\w*}}: serial
// CHECK-NOT: sched.place
sched.kernel @normalize_huge(%x: f32[64, 8000000], %y: f32[64, 8000000]) over [i = 64, r = 8000000] {
  %v = sched.load %x at 8000000*i + r : f32
  %sum = sched.reduce sum %v over [r] : f32
  %p = fusion.div %v, %sum : f32
  sched.store %p, %y at 8000000*i + r
}

// CHECK: @both_ways({{.*}} scheduler inner_outer {
// CHECK:   sched.loops [i{{\w*}}: grid, {{.*}}i{{\w*}}: serial
sched.kernel @both_ways(%x: f32[8192, 1024], %rows: f32[8192], %columns: f32[1024]) over [i = 8192, r = 1024] {
  %v = sched.load %x at 1024*i + r : f32
  %row = sched.reduce sum %v over [r] : f32
  %column = sched.reduce sum %v over [i] carried : f32
  sched.store %row, %rows at i
  sched.store %column, %columns at r
}

// CHECK:      @by_hand({{.*}}) over [i = 64] {
// CHECK:        sched.store
// CHECK-NEXT:   sched.loops [i: serial]
// CHECK-NEXT: }
sched.kernel @by_hand(%x: f32[64], %y: f32[64]) over [i = 64] {
  %v = sched.load %x at i : f32
  sched.store %v, %y at i
  sched.loops [i: serial]
}

// Each column has more bytes of statistics than of data, so a thread takes several rows.
// CHECK: @heavy_columns({{.*}} scheduler pointwise {
// CHECK:   sched.loops [{{.*}}, i{{\w*}}: unroll, j{{\w*}}: vector]
sched.kernel @heavy_columns(%x: bf16[8192, 96], %s: f64[96], %y: bf16[8192, 96]) over [i = 8192, j = 96] {
  %v = sched.load %x at 96*i + j : bf16
  %scale = sched.load %s at j : f64
  %narrow = fusion.cast %scale : bf16
  %scaled = fusion.mul %v, %narrow : bf16
  sched.store %scaled, %y at 96*i + j
}
