// RUN: fuser-opt %s --split-input-file -p combine-collectives | filecheck %s

// The first sum waits for the second, which needs the maximum.
// CHECK-LABEL: @waits
// CHECK-NEXT:    %top = fusion.all_reduce max %b over [0]
// CHECK-NEXT:    %shifted = fusion.sub %b, %top
// CHECK-NEXT:    %first, %second = fusion.all_reduce sum %a, %shifted over [0] : f32[4], f32[8]
// CHECK-NEXT:    %early = fusion.neg %first
// CHECK-NEXT:    fusion.return %early, %second
fusion.mesh [2] at [r]
fusion.func @waits(%a: f32[4], %b: f32[8], %r: i64 scalar = r) -> (f32[4], f32[8]) {
  %first = fusion.all_reduce sum %a over [0] : f32[4]
  %early = fusion.neg %first : f32[4]
  %top = fusion.all_reduce max %b over [0] : f32[8]
  %shifted = fusion.sub %b, %top : f32[8]
  %second = fusion.all_reduce sum %shifted over [0] : f32[8]
  fusion.return %early, %second
}

// -----
// One that depends on the first, another axis, another dtype, and one too large to copy.
// CHECK-LABEL:   @apart
// CHECK-COUNT-5:   %{{[a-z]+}} = fusion.all_reduce sum %{{[a-z]+}} over
fusion.mesh [2, 2] at [r, c]
fusion.func @apart(%a: f32[4], %i: i64[4], %large: f32[4000000], %r: i64 scalar = r, %c: i64 scalar = c) -> (f32[4], f32[4], i64[4], f32[4000000]) {
  %once = fusion.all_reduce sum %a over [0] : f32[4]
  %twice = fusion.all_reduce sum %once over [0] : f32[4]
  %across = fusion.all_reduce sum %a over [1] : f32[4]
  %count = fusion.all_reduce sum %i over [0] : i64[4]
  %bulk = fusion.all_reduce sum %large over [0] : f32[4000000]
  fusion.return %twice, %across, %count, %bulk
}
