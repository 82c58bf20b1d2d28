// RUN: fuser-opt %s --split-input-file -p segment,bufferize,batch-calls,bufferize,batch-calls \
// RUN:   | fuser-opt --split-input-file | filecheck %s

// Shapes and constants may differ. The tie counts within an entry.
// CHECK-LABEL: @flat
// CHECK-NEXT:    fusion.call @batch0 %a, %b, %c, %d batch {{\[}}[length = 32] with [2.0 : f32], [length = 5] with [2.0 : f32], [length = 6] with [2.0 : f32], [length = 7] with [0.5 : f32]] puts [0] into [0]
// CHECK-NEXT:    fusion.return
// CHECK-NOT:   @segment
// CHECK:       fusion.func @batch0(%[[FACTOR:.*]]: f32 scalar, %[[X:.*]]: f32[length]) -> (f32[length])
// CHECK-NEXT:    fusion.mul %[[X]], %[[FACTOR]] : f32[length]
fusion.func @flat(%a: f32[8, 4], %b: f32[5], %c: f32[2, 3] strides [1, 2], %d: f32[7]) -> () {
  %two = fusion.constant 2.0 : f32
  %half = fusion.constant 0.5 : f32
  %0 = fusion.mul %a, %two : f32[8, 4]
  %1 = fusion.mul %b, %two : f32[5]
  %2 = fusion.mul %c, %two : f32[2, 3]
  %3 = fusion.mul %d, %half : f32[7]
  %4 = fusion.update %a, %0 : f32[8, 4]
  %5 = fusion.update %b, %1 : f32[5]
  %6 = fusion.update %c, %2 : f32[2, 3] strides [1, 2]
  %7 = fusion.update %d, %3 : f32[7]
  fusion.return
}

// -----
// A function that is not flat keeps its shapes.
// CHECK-LABEL: @rows
// CHECK-NEXT:    fusion.call @batch0 %a, %b, %c, %d batch {{\[}}[], [], [], []]
// CHECK-NEXT:    fusion.call @segment4 %e
// CHECK:       fusion.func @batch0(%{{.*}}: f32[2, 3])
fusion.func @rows(%a: f32[2, 3], %b: f32[2, 3], %c: f32[2, 3], %d: f32[2, 3], %e: f32[2, 4]) -> (f32[2], f32[2], f32[2], f32[2], f32[2]) {
  %0 = fusion.sum %a dims [1] : f32[2]
  %1 = fusion.sum %b dims [1] : f32[2]
  %2 = fusion.sum %c dims [1] : f32[2]
  %3 = fusion.sum %d dims [1] : f32[2]
  %4 = fusion.sum %e dims [1] : f32[2]
  fusion.return %0, %1, %2, %3, %4
}

// -----
// The results are all alive in the end, so it costs nothing to allocate them at once.
// CHECK-LABEL: @held
// CHECK-NEXT:    fusion.call @batch0
fusion.func @held(%a: f32[64], %b: f32[64], %c: f32[64], %d: f32[64]) -> (f32[64], f32[64], f32[64], f32[64]) {
  %0 = fusion.exp %a : f32[64]
  %1 = fusion.exp %b : f32[64]
  %2 = fusion.exp %c : f32[64]
  %3 = fusion.exp %d : f32[64]
  fusion.return %0, %1, %2, %3
}

// -----
// Here each call frees its operand, and a batch would need the memory of all four.
// CHECK-LABEL: @donated
// CHECK-COUNT-4: fusion.call @segment0
fusion.donated
fusion.func @donated(%a: f32[64], %b: f32[64], %c: f32[64], %d: f32[64]) -> (f32[64], f32[64], f32[64], f32[64]) {
  %0 = fusion.exp %a : f32[64]
  %1 = fusion.exp %b : f32[64]
  %2 = fusion.exp %c : f32[64]
  %3 = fusion.exp %d : f32[64]
  fusion.return %0, %1, %2, %3
}

// -----
// No call moves past an opaque one.
// CHECK-LABEL: @parted
// CHECK-COUNT-2: fusion.call @segment0
// CHECK-NEXT:    fusion.opaque
// CHECK-COUNT-2: fusion.call @segment0
fusion.func @parted(%a: f32[64], %b: f32[64], %c: f32[64], %d: f32[64]) -> (f32[64], f32[64], f32[64], f32[64]) {
  %0 = fusion.exp %a : f32[64]
  %1 = fusion.exp %b : f32[64]
  fusion.opaque "aten._print.default" arguments "'half'" fence
  %2 = fusion.exp %c : f32[64]
  %3 = fusion.exp %d : f32[64]
  fusion.return %0, %1, %2, %3
}

// -----
// Casts of inputs that backward will need run first, and casts to results run last.
// CHECK-LABEL: @casts
// CHECK-NEXT:    fusion.call @batch{{.*}} %a, %b, %c, %d batch
// CHECK-COUNT-4: fusion.opaque
// CHECK-NEXT:    fusion.call @batch
// CHECK-NEXT:    aten.ones
fusion.func @casts(%a: f32[8], %b: f32[8], %c: f32[8], %d: f32[8]) -> (bf16[8], bf16[8], bf16[8], bf16[8], f32[8], f32[8], f32[8], f32[8], f32[64]) {
  %a0 = fusion.cast %a : bf16[8]
  %a1 = fusion.opaque "aten.erf.default" %a0 arguments "x0" : bf16[8] strides [1]
  %a2 = fusion.cast %a1 : f32[8]
  %b0 = fusion.cast %b : bf16[8]
  %b1 = fusion.opaque "aten.erf.default" %b0 arguments "x0" : bf16[8] strides [1]
  %b2 = fusion.cast %b1 : f32[8]
  %c0 = fusion.cast %c : bf16[8]
  %c1 = fusion.opaque "aten.erf.default" %c0 arguments "x0" : bf16[8] strides [1]
  %c2 = fusion.cast %c1 : f32[8]
  %d0 = fusion.cast %d : bf16[8]
  %d1 = fusion.opaque "aten.erf.default" %d0 arguments "x0" : bf16[8] strides [1]
  %d2 = fusion.cast %d1 : f32[8]
  %peak = fusion.opaque "aten.ones.default" arguments "[64]" : f32[64] strides [1]
  fusion.return %a0, %b0, %c0, %d0, %a2, %b2, %c2, %d2, %peak
}

// -----
// Here each cast is dead after its call, so running them together would raise the peak.
// CHECK-LABEL: @dead_casts
// CHECK-NOT:     batch
fusion.func @dead_casts(%a: f32[8], %b: f32[8], %c: f32[8], %d: f32[8]) -> () {
  %a0 = fusion.cast %a : bf16[8]
  fusion.opaque "aten.erf.default" %a0 arguments "x0"
  %b0 = fusion.cast %b : bf16[8]
  fusion.opaque "aten.erf.default" %b0 arguments "x0"
  %c0 = fusion.cast %c : bf16[8]
  fusion.opaque "aten.erf.default" %c0 arguments "x0"
  %d0 = fusion.cast %d : bf16[8]
  fusion.opaque "aten.erf.default" %d0 arguments "x0"
  fusion.return
}
