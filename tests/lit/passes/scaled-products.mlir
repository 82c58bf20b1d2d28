// A scaled product of 8-bit floats is a product, with its scales in the epilogue.
// RUN: fuser-opt %s --split-input-file -p 'segment,fuse-products{matmul=generated}' | filecheck %s

// CHECK-LABEL: @by_row
// CHECK-NEXT:    fusion.call @product0 %x, %w, %a, %b
// CHECK:         %[[P:.*]] = fusion.contract %x, %w : f32[256, 128]
// CHECK:         %[[A:.*]] = fusion.mul %[[P]],
// CHECK:         %[[B:.*]] = fusion.mul %[[A]],
// CHECK-NEXT:    fusion.cast %[[B]] : bf16[256, 128]
fusion.func @by_row(%x: f8e4m3[256, 512], %w: f8e4m3[512, 128] strides [1, 512], %a: f32[256, 1], %b: f32[1, 128]) -> (bf16[256, 128]) {
  %y = fusion.opaque "aten._scaled_mm.default" %x, %w, %a, %b arguments "x0, x1, x2, x3, None, None, torch.bfloat16, True" : bf16[256, 128]
  fusion.return %y
}

// -----
// CHECK-LABEL: @precise_sum
// CHECK:         fusion.contract %x, %w precise : f32[256, 128]
fusion.func @precise_sum(%x: f8e4m3[256, 512], %w: f8e4m3[512, 128] strides [1, 512], %a: f32[256, 1], %b: f32[1, 128]) -> (bf16[256, 128]) {
  %y = fusion.opaque "aten._scaled_mm.default" %x, %w, %a, %b arguments "x0, x1, x2, x3, out_dtype=torch.bfloat16" : bf16[256, 128]
  fusion.return %y
}

// -----
// CHECK-LABEL: @by_block
// CHECK-NEXT:    "aten._scaled_mm.default"
fusion.func @by_block(%x: f8e4m3[256, 512], %w: f8e4m3[512, 128] strides [1, 512], %a: f32[256, 4], %b: f32[4, 128]) -> (bf16[256, 128]) {
  %y = fusion.opaque "aten._scaled_mm.default" %x, %w, %a, %b arguments "x0, x1, x2, x3, None, None, torch.bfloat16, True" : bf16[256, 128]
  fusion.return %y
}

// -----
// Tensor cores cannot transpose 8-bit elements.
// CHECK-LABEL: @row_major
// CHECK-NEXT:    "aten._scaled_mm.default"
fusion.func @row_major(%x: f8e4m3[256, 512], %w: f8e4m3[512, 128], %a: f32[256, 1], %b: f32[1, 128]) -> (bf16[256, 128]) {
  %y = fusion.opaque "aten._scaled_mm.default" %x, %w, %a, %b arguments "x0, x1, x2, x3, None, None, torch.bfloat16, True" : bf16[256, 128]
  fusion.return %y
}
