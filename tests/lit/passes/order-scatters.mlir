// RUN: fuser-opt %s -p order-scatters | filecheck %s

fusion.func @main(%x: f32[100], %u: f32[300], %index: i64[300], %long: f32[100000], %few: f32[4],
    %at: i64[4]) -> (f32[100], f32[100000], f32[100000]) {
  // Each element of the result fetches the last value that goes to it.
  // CHECK: fusion.scatter_reduce max {{.*}} : i32[100]
  // CHECK: fusion.gather %u, {{.*}} : f32[100]
  // CHECK: fusion.where {{.*}}, %x : f32[100]
  %pulled = fusion.scatter %x, %u, %index dims [0] : f32[100]
  // A few elements find the last of their equals among themselves.
  // CHECK: %[[LAST:.*]] = fusion.gather %few, {{.*}} : f32[4]
  // CHECK: fusion.scatter %long, %[[LAST]], %at
  %sparse = fusion.scatter %long, %few, %at dims [0] : f32[100000]
  // CHECK-NEXT: fusion.scatter %long, %u, %index
  %any = fusion.scatter %long, %u, %index dims [0] : f32[100000]
  fusion.return %pulled, %sparse, %any
}
