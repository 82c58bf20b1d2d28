// RUN: fuser-opt %s --split-input-file -p fold-one-hot-sums | filecheck %s

// CHECK-LABEL: @one_hot
// CHECK-NOT:     fusion.sum
// CHECK:         fusion.size 8
// CHECK:         %[[INSIDE:.*]] = fusion.bitwise_and
// CHECK:         fusion.where %[[INSIDE]], %{{.*}} : f32[m]
// CHECK-NEXT:    fusion.return
fusion.func @one_hot(%target: i64[m, expanded 8], %g: bf16[m, expanded 8]) -> (f32[m]) {
  %iota = fusion.iota : i64[8]
  %class = fusion.broadcast %iota dims [1] : i64[expanded m, 8]
  %hit = fusion.eq %class, %target : i1[m, 8]
  %zero = fusion.constant 0.0 : bf16
  %x = fusion.where %hit, %g, %zero : bf16[m, 8]
  %wide = fusion.cast %x : f32[m, 8]
  %sum = fusion.sum %wide dims [1] : f32[m]
  fusion.return %sum
}

// -----
// A target that differs along the row may be hit many times.
// CHECK-LABEL: @many_hits
// CHECK:         fusion.sum
fusion.func @many_hits(%target: i64[m, 8], %g: f32) -> (f32[m]) {
  %iota = fusion.iota : i64[8]
  %class = fusion.broadcast %iota dims [1] : i64[expanded m, 8]
  %hit = fusion.eq %class, %target : i1[m, 8]
  %zero = fusion.constant 0.0 : f32
  %x = fusion.where %hit, %g, %zero : f32[m, 8]
  %sum = fusion.sum %x dims [1] : f32[m]
  fusion.return %sum
}

// -----
// The positions count rows here, so a row is all hits or none.
// CHECK-LABEL: @other_dimension
// CHECK:         fusion.sum
fusion.func @other_dimension(%target: i64, %g: f32) -> (f32[8]) {
  %iota = fusion.iota : i64[8]
  %class = fusion.broadcast %iota dims [0] : i64[8, expanded 8]
  %hit = fusion.eq %class, %target : i1[8, 8]
  %zero = fusion.constant 0.0 : f32
  %x = fusion.where %hit, %g, %zero : f32[8, 8]
  %sum = fusion.sum %x dims [1] : f32[8]
  fusion.return %sum
}
