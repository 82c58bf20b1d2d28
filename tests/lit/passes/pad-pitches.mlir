// RUN: fuser-opt %s --split-input-file -p segment,pad-pitches | filecheck %s

// The gradient of the logits feeds two products, one of them through a transposed alias.
// CHECK-LABEL: @gradients
// CHECK-NEXT:    %g = fusion.call @segment0 %logits : bf16[4096, 30522] strides [30528, 1]
// CHECK:         %t = fusion.alias %g : bf16[30522, 4096] strides [1, 30528]
// CHECK:       fusion.func @segment0({{.*}}) -> (bf16[4096, 30522] strides [30528, 1])
fusion.func @gradients(%logits: bf16[4096, 30522], %x: bf16[4096, 768], %w: bf16[30522, 768]) -> (bf16[4096, 768], bf16[30522, 768]) {
  %g = fusion.exp %logits : bf16[4096, 30522] strides [30522, 1]
  %dx = fusion.opaque "aten.mm.default" %g, %w arguments "x0, x1" : bf16[4096, 768]
  %t = fusion.alias %g : bf16[30522, 4096] strides [1, 30522]
  %dw = fusion.opaque "aten.mm.default" %t, %x arguments "x0, x1" : bf16[30522, 768]
  fusion.return %dx, %dw
}

// -----
// CHECK-LABEL: @returned
// CHECK-NOT:     30528
fusion.func @returned(%logits: bf16[4096, 30522], %w: bf16[30522, 768]) -> (bf16[4096, 768], bf16[4096, 30522]) {
  %g = fusion.exp %logits : bf16[4096, 30522]
  %dx = fusion.library matmul %g, %w : bf16[4096, 768]
  fusion.return %dx, %g
}

// -----
// An alias whose rows are not those of the tensor needs it dense.
// CHECK-LABEL: @regrouped
// CHECK-NOT:     30528
fusion.func @regrouped(%logits: bf16[4096, 30522], %w: bf16[61044, 768]) -> (bf16[2048, 768]) {
  %g = fusion.exp %logits : bf16[4096, 30522] strides [30522, 1]
  %t = fusion.alias %g : bf16[2048, 61044] strides [61044, 1]
  %dx = fusion.library matmul %t, %w : bf16[2048, 768]
  fusion.return %dx
}
