// RUN: fuser-opt %s --split-input-file -p unify-extents | filecheck %s

// CHECK-NOT:   fusion.check
// CHECK-LABEL: @pointwise(%x: f32[a, b], %y: f32[a, b])
fusion.func @pointwise(%x: f32[a, b], %y: f32[c, d]) -> (f32[a, b]) {
  %z = fusion.add %x, %y : f32[a, b]
  fusion.return %z
}

// -----
// CHECK-LABEL: @through_a_cat(%x: f32[a], %y: f32[b], %z: f32[a + b])
fusion.func @through_a_cat(%x: f32[a], %y: f32[b], %z: f32[c]) -> (f32[c]) {
  %both = fusion.cat %x, %y dim 0 : f32[a + b]
  %sum = fusion.add %both, %z : f32[c]
  fusion.return %sum
}

// -----
// Equal examples prove nothing, and a size that may be 1 may stretch.
// CHECK:       fusion.check
// CHECK-LABEL: @may_differ(%x: f32[a], %y: f32[b], %z: f32[c])
fusion.hint [a = 4, b = 4, c = 4]
fusion.func @may_differ(%x: f32[a], %y: f32[b], %z: f32[c]) -> (f32[b], f32[c]) {
  %wide = fusion.broadcast %x dims [0] : f32[b]
  fusion.return %wide, %z
}
