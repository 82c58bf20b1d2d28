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
// For weights that need no decoding, these rows are too many.
// CHECK-LABEL: @plain
// CHECK-NEXT:    fusion.library linear
fusion.func @plain(%x: bf16[33, 512], %w: bf16[4096, 512]) -> (bf16[33, 4096]) {
  %y = fusion.library linear %x, %w : bf16[33, 4096]
  fusion.return %y
}

// -----
// CHECK:       fusion.guard m <= 32
// CHECK-LABEL: @guarded
// CHECK:         fusion.contract
fusion.hint [m = 2]
fusion.func @guarded(%x: bf16[m, 512], %w: bf16[4096, 512]) -> (bf16[m, 4096]) {
  %y = fusion.library linear %x, %w : bf16[m, 4096]
  fusion.return %y
}

// -----
// Products that share their rows become one.
// CHECK-LABEL: @siblings
// CHECK:         fusion.cat %wq, %wk dim 0 : bf16[2560, 512]
// CHECK:         fusion.contract %x
// CHECK-NOT:     fusion.contract
// CHECK:         fusion.slice {{.*}} start [0, 2048]
fusion.func @siblings(%x: bf16[1, 512], %wq: bf16[2048, 512], %wk: bf16[512, 512]) -> (bf16[1, 2048], bf16[1, 512]) {
  %q = fusion.library linear %x, %wq : bf16[1, 2048]
  %k = fusion.library linear %x, %wk : bf16[1, 512]
  fusion.return %q, %k
}

// -----
// Each chunk of the keys has a softmax of its own, and a second one weighs the chunks.
// CHECK-LABEL: @attention
// CHECK:         fusion.contract {{.*}} : f32[1, 32, 16, 1, 128]
// CHECK:         fusion.max {{.*}} dims [4]
// CHECK:         fusion.contract {{.*}} : f32[1, 32, 16, 1, 64]
// CHECK:         fusion.boundary
// CHECK:         fusion.max {{.*}} dims [2]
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

// -----
// The joint product takes the place of the first, so the weights of the second move up.
// CHECK-LABEL: @later_weights
// CHECK:         %left = fusion.alias %wk
// CHECK:         fusion.cat %wq, %left dim 0
fusion.func @later_weights(%x: bf16[1, 512], %wq: bf16[2048, 512], %wk: bf16[512, 1024]) -> (bf16[1, 2048], bf16[1, 512]) {
  %q = fusion.library linear %x, %wq : bf16[1, 2048]
  %left = fusion.alias %wk : bf16[512, 512] strides [1024, 1]
  %k = fusion.library linear %x, %left : bf16[1, 512]
  fusion.return %q, %k
}
