// In a graph that is not yet segmented, a product is a sum of a multiply.
// RUN: fuser-opt %s -p segment | filecheck %s
// RUN: fuser-run %s --check

// CHECK: fusion.mul {{.*}} : f32[2, 3, 5, 4]
// CHECK: fusion.sum {{.*}} dims [2] : f32[2, 3, 4]
fusion.func @main(%x: bf16[2, 3, 5], %w: bf16[2, 5, 4]) -> (f32[2, 3, 4]) {
  %y = fusion.contract %x, %w : f32[2, 3, 4]
  fusion.return %y
}
