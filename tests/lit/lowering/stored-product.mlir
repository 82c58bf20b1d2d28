// RUN: fuser-opt %S/../../../examples/linear_relu.mlir -p fusion-to-gpu | fuser-opt - | filecheck %s

// An op without operands does not take the result of the next op for one.
// CHECK:      ptx.wgmma_fence
// CHECK-NEXT: %{{.*}} =
