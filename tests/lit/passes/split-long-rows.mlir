// RUN: fuser-opt %s -p split-long-rows | filecheck %s

fusion.func @main(%x: f32[4, 65536], %short: f32[4, 128], %row: f32[8388608], %ids: i32[5000])
    -> (i32[5000], f32[4, 16], f32[4, 8], f32[4, 65536], f32[8388608], f32[8388608]) {
  // CHECK: fusion.reshape %x : f32[4, 1024, 64]
  // CHECK-NEXT: fusion.max {{.*}} dims [2] : f32[4, 1024]
  // CHECK-NEXT: fusion.sort {{.*}} dim 1 descending : f32[4, 16], i64[4, 16]
  // CHECK: %[[LEFT:.*]] = fusion.reshape {{.*}} : f32[4, 1024]
  // CHECK-NEXT: fusion.sort %[[LEFT]] dim 1 descending : f32[4, 16], i64[4, 16]
  %top, %i = fusion.sort %x dim 1 descending : f32[4, 16], i64[4, 16]
  // CHECK: fusion.sort %short
  %few, %j = fusion.sort %short dim 1 : f32[4, 8], i64[4, 8]
  // CHECK: fusion.library sort %x
  %all, %k = fusion.sort %x dim 1 : f32[4, 65536], i64[4, 65536]
  // CHECK: fusion.library cumsum %row
  %alone = fusion.scan sum %row dim 0 : f32[8388608]
  // CHECK: fusion.scan sum %size
  %size = fusion.abs %row : f32[8388608]
  %fused = fusion.scan sum %size dim 0 : f32[8388608]
  // CHECK: fusion.sort {{.*}} dim 1 : i32[5, 1024], i64[5, 1024]
  // CHECK: fusion.sum {{.*}} dims [0] : i32[5, 1024]
  // CHECK: fusion.scatter {{.*}} dims [0] : i32[5120]
  %merged, %l = fusion.sort %ids dim 0 : i32[5000], i64[5000]
  fusion.return %merged, %top, %few, %all, %alone, %fused
}
