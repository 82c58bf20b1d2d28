// RUN: fuser-opt %s -p segment --split-input-file | filecheck %s
// RUN: fuser-opt %s -p fusion-to-gpu --split-input-file -o %t

// A bias that all 64 samples look up is stored once.
// CHECK-LABEL: @shared_lookup
// CHECK-NEXT:    %[[BIAS:.*]] = fusion.call @segment0 %table, %places : bf16[64, 64]
// CHECK-NEXT:    fusion.call @segment1 %q, %k, %[[BIAS]], %v
fusion.func @shared_lookup(%q: bf16[64, 64, 32], %k: bf16[64, 64, 32], %v: bf16[64, 64, 32], %table: bf16[225], %places: i64[4096]) -> (bf16[64, 64, 32]) {
  %s = fusion.scores %q, %k : f32[64, 64, 64]
  %found = fusion.gather %table, %places dim 0 : bf16[4096]
  %square = fusion.reshape %found : bf16[64, 64]
  %wide = fusion.cast %square : f32[64, 64]
  %bias = fusion.broadcast %wide dims [1, 2] : f32[expanded 64, 64, 64]
  %x = fusion.add %s, %bias : f32[64, 64, 64]
  %y = fusion.chain %x, %v : bf16[64, 64, 32]
  fusion.return %y
}

// -----

// Stored scores are products. No tile has the registers for all these loads, so the epilogue is cut.
// CHECK-LABEL: @crowded_epilogue
// CHECK-COUNT-2: fusion.call
fusion.func @crowded_epilogue(%q: bf16[64, 49, 32], %k: bf16[64, 49, 32], %a: f64[64, 49, 49], %b: f64[64, 49, 49], %c: f64[64, 49, 49], %d: f64[64, 49, 49]) -> (f64[64, 49, 49]) {
  %s = fusion.scores %q, %k : f32[64, 49, 49]
  %0 = fusion.cast %s : f64[64, 49, 49]
  %1 = fusion.add %0, %a : f64[64, 49, 49]
  %2 = fusion.mul %1, %b : f64[64, 49, 49]
  %3 = fusion.add %2, %c : f64[64, 49, 49]
  %4 = fusion.mul %3, %d : f64[64, 49, 49]
  fusion.return %4
}
