// RUN: fuser-opt %s --split-input-file -p remove-empty | filecheck %s

// CHECK-LABEL: @empty
// CHECK-NEXT:    %{{.*}} = fusion.alloc : f32[4, 0]
// CHECK-NEXT:    %[[LOW:.*]] = fusion.constant -inf : f32
// CHECK-NEXT:    fusion.broadcast %[[LOW]] dims [] : f32[4]
// CHECK-NEXT:    fusion.cat %x, %x dim 1
// CHECK-NEXT:    fusion.return
fusion.func @empty(%e: f32[4, 0], %x: f32[4, 2]) -> (f32[4, 0], f32[4], f32[4, 4]) {
  %neg = fusion.neg %e : f32[4, 0]
  %top = fusion.max %e dims [1] : f32[4]
  %all = fusion.cat %x, %e, %x dim 1 : f32[4, 4]
  fusion.return %neg, %top, %all
}

// -----
// CHECK-LABEL: @might_be_empty
// CHECK-NEXT:    fusion.max %x
fusion.func @might_be_empty(%x: f32[4, n]) -> (f32[4]) {
  %top = fusion.max %x dims [1] : f32[4]
  fusion.return %top
}
