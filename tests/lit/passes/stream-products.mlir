// A product with few rows becomes ops of the graph.
// RUN: fuser-opt %s --split-input-file -p stream-products | filecheck %s
// RUN: fuser-opt %s --split-input-file -p 'stream-products{matmul=library}' | filecheck %s --check-prefix NONE

// NONE-NOT: fusion.contract

// The alias that the call took becomes a view, so the cast can fuse.
// CHECK-LABEL: @decoded
// CHECK:         %[[T:.*]] = fusion.permute %w dims [1, 0]
// CHECK-NEXT:    %[[P:.*]] = fusion.contract %x, %[[T]] : f32[16, 4096]
// CHECK-NEXT:    %[[R:.*]] = fusion.cast %[[P]] : bf16[16, 4096]
// CHECK-NEXT:    %y = fusion.copy %[[R]] : bf16[16, 4096] strides [4096, 1]
fusion.func @decoded(%x: bf16[16, 512], %packed: i8[4096, 512]) -> (bf16[16, 4096]) {
  %wide = fusion.cast %packed : bf16[4096, 512]
  %w = fusion.copy %wide : bf16[4096, 512] strides [512, 1]
  %t = fusion.alias %w : bf16[512, 4096] strides [1, 512]
  %y = fusion.opaque "aten.mm.default" %x, %t arguments "x0, x1" : bf16[16, 4096]
  fusion.return %y
}

// -----
// For weights that need no decoding, the same rows are too many.
// CHECK-LABEL: @plain
// CHECK-NEXT:    fusion.library linear
fusion.func @plain(%x: bf16[16, 512], %w: bf16[4096, 512]) -> (bf16[16, 4096]) {
  %y = fusion.library linear %x, %w : bf16[16, 4096]
  fusion.return %y
}

// -----
// CHECK:       fusion.guard m <= 6
// CHECK-LABEL: @guarded
// CHECK:         fusion.contract
fusion.hint [m = 2]
fusion.func @guarded(%x: bf16[m, 512], %w: bf16[4096, 512]) -> (bf16[m, 4096]) {
  %y = fusion.library linear %x, %w : bf16[m, 4096]
  fusion.return %y
}

// -----
// CHECK-LABEL: @attention
// CHECK:         fusion.contract %q, {{.*}} : f32[1, 32, 1, 2048]
// CHECK:         fusion.cast %bias
// CHECK:         fusion.max
// CHECK:         fusion.contract {{.*}} : f32[1, 32, 1, 64]
// CHECK-NOT:     fusion.opaque
fusion.func @attention(%q: bf16[1, 32, 1, 64], %k: bf16[1, 8, 2048, 64], %v: bf16[1, 8, 2048, 64], %bias: bf16[1, 1, 1, 2048]) -> (bf16[1, 32, 1, 64]) {
  %y, %sums = fusion.opaque "aten._scaled_dot_product_cudnn_attention.default" %q, %k, %v, %bias arguments "x0, x1, x2, attn_bias=x3, compute_log_sumexp=False, scale=0.5" unpacks : bf16[1, 32, 1, 64], f32[1, 32, 1]
  fusion.return %y
}

// -----
// CHECK-LABEL: @dropout
// CHECK-NEXT:    fusion.opaque
fusion.func @dropout(%q: bf16[1, 32, 1, 64], %k: bf16[1, 8, 2048, 64], %v: bf16[1, 8, 2048, 64]) -> (bf16[1, 32, 1, 64]) {
  %y, %sums = fusion.opaque "aten._scaled_dot_product_cudnn_attention.default" %q, %k, %v arguments "x0, x1, x2, None, False, 0.1" unpacks : bf16[1, 32, 1, 64], f32[1, 32, 1]
  fusion.return %y
}
