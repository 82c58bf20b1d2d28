// RUN: fuser-opt %s --split-input-file -p segment,fuse-products | filecheck %s

// Only the factor whose rows are out of alignment is copied, and its rows then start on cache lines.
// CHECK-LABEL: @odd_weight
// CHECK-NEXT:    %[[W:.*]] = fusion.call @repack0 %w : bf16[768, 30522] strides [30528, 1]
// CHECK-NEXT:    %y = fusion.call @product0 %x, %[[W]]
// CHECK:       fusion.func @repack0
// CHECK-NEXT:    fusion.copy
fusion.func @odd_weight(%x: bf16[4096, 768], %w: bf16[768, 30522]) -> (bf16[4096, 30522]) {
  %y = fusion.library matmul %x, %w : bf16[4096, 30522]
  fusion.return %y
}

// -----
// The gradient of a layer's input sums across the rows of the weight, which tf32 cannot.
// CHECK-LABEL: @gradient
// CHECK-NEXT:    %[[W:.*]] = fusion.call @repack0 %w : f32[768, 3072] strides [1, 768]
// CHECK-NEXT:    %dx = fusion.call @product0 %dy, %[[W]], %slope
fusion.allow_tf32
fusion.func @gradient(%dy: f32[8192, 768], %w: f32[768, 3072], %slope: f32[8192, 3072]) -> (f32[8192, 3072]) {
  %h = fusion.library matmul %dy, %w : f32[8192, 3072]
  %dx = fusion.mul %h, %slope : f32[8192, 3072]
  fusion.return %dx
}

// -----
// The copy for one product lies between another product and its reader.
// CHECK-LABEL: @interleaved
// CHECK-COUNT-2: fusion.call @product
// CHECK-NOT:     fusion.library
fusion.func @interleaved(%x: bf16[4096, 768], %w: bf16[768, 5001], %v: bf16[768, 5001]) -> (bf16[4096, 5001], bf16[4096, 5001]) {
  %a = fusion.library matmul %x, %w : bf16[4096, 5001]
  %b = fusion.library matmul %x, %v : bf16[4096, 5001]
  %y = fusion.neg %b : bf16[4096, 5001]
  %z = fusion.abs %a : bf16[4096, 5001]
  fusion.return %y, %z
}
