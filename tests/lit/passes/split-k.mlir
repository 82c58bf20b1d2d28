// With few tiles, blocks share each sum, and a second kernel adds the parts in order.
// RUN: fuser-opt %s -p form-kernels,schedule | filecheck %s

// CHECK:      %[[PARTS:.*]] = fusion.alloc : f32[2, 128, 256]
// CHECK-NEXT: sched.launch @product0 %x, %w, %[[PARTS]]
// CHECK-NEXT: sched.launch @product0_finish %[[PARTS]], %r, %y
// CHECK:      sched.kernel @product0({{.*}}) over [part = 2, i = 128, j = 256] settled [1] scheduler matmul
// CHECK-NEXT:   sched.load %x at 1000*i + 512*part + s mask [512*part + s <= 999] : bf16
// CHECK:        sched.contract {{.*}} over [s = 512] : f32
// CHECK-NEXT:   sched.store {{.*}}, %partials at 256*i + j + 32768*part
// CHECK:      sched.kernel @product0_finish({{.*}}) over [i = 128, j = 256] scheduler pointwise
// CHECK-NEXT:   %[[FIRST:.*]] = sched.load %partials at 256*i + j : f32
// CHECK-NEXT:   %[[SECOND:.*]] = sched.load %partials at 256*i + j + 32768 : f32
// CHECK-NEXT:   fusion.add %[[FIRST]], %[[SECOND]]
sched.params @product0 set [split_k = 2]
fusion.func @main(%x: bf16[128, 1000], %w: bf16[1000, 256], %r: bf16[128, 256]) -> (bf16[128, 256]) {
  %y = fusion.call @product0 %x, %w, %r settled [1, 2] : bf16[128, 256]
  fusion.return %y
}
fusion.func @product0(%x: bf16[128, 1000], %w: bf16[1000, 256], %r: bf16[128, 256]) -> (bf16[128, 256]) {
  %p = fusion.contract %x, %w : f32[128, 256]
  %h = fusion.cast %p : bf16[128, 256]
  %y = fusion.add %h, %r : bf16[128, 256]
  fusion.return %y
}
