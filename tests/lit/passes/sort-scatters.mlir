// RUN: fuser-opt %s --split-input-file -p sort-scatters | filecheck %s

fusion.func @main(%x: f32[5000, 64], %u: f32[2000, 64], %rows: i64[2000], %bins: f32[16], %w: f32[2000],
    %two: f32[2], %at: i32[2]) -> (f32[5000, 64], f32[16], f32[16]) {
  // A chunk's first run is reduced apart, and the owner of the row adds those partial results.
  // CHECK: fusion.sort {{.*}} : i16[2000], i64[2000]
  // CHECK: fusion.boundary {{.*}} : i32[5001]
  // CHECK: %[[HEADS:.*]] = fusion.reduce_ranges sum %x, %[[SORTED:\w+]], {{.*}} : f32[5000, 64]
  // CHECK: %[[CHUNKS:.*]] = fusion.reduce_ranges sum %{{\w+}}, %[[SORTED]], {{.*}} : f32[63, 64]
  // CHECK: fusion.reduce_ranges sum %[[HEADS]], %[[CHUNKS]], {{.*}} : f32[5000, 64]
  %index = fusion.broadcast %rows dims [0] : i64[2000, expanded 64]
  %sorted = fusion.scatter_reduce sum %x, %u, %index dim 0 : f32[5000, 64]
  // CHECK-NOT: fusion.sort
  // CHECK: fusion.eq {{.*}} : i1[2000, 16]
  // CHECK: fusion.max {{.*}} dims [0] : f32[16]
  %compared = fusion.scatter_reduce max %bins, %w, %rows dim 0 : f32[16]
  // CHECK-NOT: fusion.prod
  // CHECK-COUNT-2: fusion.where
  %unrolled = fusion.scatter_reduce prod %bins, %two, %at dim 0 : f32[16]
  fusion.return %sorted, %compared, %unrolled
}

// -----
// CHECK-LABEL: @elements
fusion.func @elements(%short: f32[1000], %long: f32[100000], %u: f32[500000], %index: i64[500000])
    -> (f32[1000], f32[100000], f32[100000]) {
  // CHECK: %[[BINS:.*]] = fusion.reduce_bins sum {{.*}} : f32[123, 1000]
  // CHECK: fusion.sum %[[BINS]] dims [0]
  %binned = fusion.scatter_reduce sum %short, %u, %index dim 0 : f32[1000]
  // CHECK: fusion.scatter %long, %u, {{.*}} by min : f32[100000]
  %least = fusion.scatter_reduce min %long, %u, %index dim 0 : f32[100000]
  // The exponents come first, and then the fixed-point numbers.
  // CHECK: fusion.scatter {{.*}} by max : i32[100000]
  // CHECK: fusion.scatter {{.*}} by sum : i64[100000]
  %total = fusion.scatter_reduce sum %long, %u, %index dim 0 : f32[100000]
  fusion.return %binned, %least, %total
}
