// RUN: fuser-opt %s --split-input-file -p sum-by-sample | filecheck %s

// CHECK-LABEL: @beside_a_norm
// CHECK:         fusion.reshape %y : f32[4, 64, 128]
// CHECK-NEXT:    %[[PARTS:.*]] = fusion.sum %{{.*}} dims [1] : f32[4, 128]
// CHECK-NEXT:    fusion.sum %[[PARTS]] dims [0] : f32[128]
fusion.func @beside_a_norm(%x: f32[4, 64, 128], %y: f32[256, 128]) -> (f32[4, 64], f32[4, 128], f32[128]) {
  %rows = fusion.sum %x dims [2] : f32[4, 64]
  %samples = fusion.sum %x dims [1] : f32[4, 128]
  %all = fusion.sum %y dims [0] : f32[128]
  fusion.return %rows, %samples, %all
}

// -----
// No kernel would carry these.
// CHECK-LABEL: @without_rows
// CHECK:         fusion.sum %x dims [0, 1]
fusion.func @without_rows(%x: f32[4, 64, 128]) -> (f32[4, 128], f32[128]) {
  %samples = fusion.sum %x dims [1] : f32[4, 128]
  %all = fusion.sum %x dims [0, 1] : f32[128]
  fusion.return %samples, %all
}
