// RUN: fuser-opt %s -p form-chains --split-input-file | filecheck %s

// CHECK-LABEL: @attention
// CHECK:      %[[S:.*]] = fusion.scores %q, %{{.*}} : f32[4, 128, 128]
// CHECK:      %x = fusion.tanh %[[S]]
// CHECK:      fusion.attend %x, %v
// CHECK-NOT:  fusion.library
fusion.func @attention(%q: bf16[4, 128, 64], %k: bf16[4, 64, 128], %v: bf16[4, 128, 64]) -> (bf16[4, 128, 64]) {
  %s = fusion.library matmul %q, %k : bf16[4, 128, 128]
  %wide = fusion.cast %s : f32[4, 128, 128]
  %x = fusion.tanh %wide : f32[4, 128, 128]
  %top = fusion.max %x dims [2] : f32[4, 128]
  %tops = fusion.broadcast %top dims [0, 1] : f32[4, 128, expanded 128]
  %shifted = fusion.sub %x, %tops : f32[4, 128, 128]
  %e = fusion.exp %shifted : f32[4, 128, 128]
  %total = fusion.sum %e dims [2] : f32[4, 128]
  %totals = fusion.broadcast %total dims [0, 1] : f32[4, 128, expanded 128]
  %p = fusion.div %e, %totals : f32[4, 128, 128]
  %w = fusion.cast %p : bf16[4, 128, 128]
  %o = fusion.library matmul %w, %v : bf16[4, 128, 64]
  fusion.return %o
}

// -----

// The totals of the rows are spread along the columns, so this is no softmax.
// CHECK-LABEL: @crossed
// CHECK-NOT:  fusion.attend
fusion.func @crossed(%q: bf16[4, 128, 64], %k: bf16[4, 64, 128], %v: bf16[4, 128, 64]) -> (bf16[4, 128, 64]) {
  %s = fusion.library matmul %q, %k : bf16[4, 128, 128]
  %x = fusion.cast %s : f32[4, 128, 128]
  %top = fusion.max %x dims [2] : f32[4, 128]
  %tops = fusion.broadcast %top dims [0, 1] : f32[4, 128, expanded 128]
  %shifted = fusion.sub %x, %tops : f32[4, 128, 128]
  %e = fusion.exp %shifted : f32[4, 128, 128]
  %total = fusion.sum %e dims [2] : f32[4, 128]
  %totals = fusion.broadcast %total dims [0, 2] : f32[4, expanded 128, 128]
  %p = fusion.div %e, %totals : f32[4, 128, 128]
  %w = fusion.cast %p : bf16[4, 128, 128]
  %o = fusion.library matmul %w, %v : bf16[4, 128, 64]
  fusion.return %o
}
