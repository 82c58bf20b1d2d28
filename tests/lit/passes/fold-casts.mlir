// RUN: fuser-opt %s --split-input-file -p fold-casts | filecheck %s

// CHECK-LABEL: @lossless
// CHECK-NEXT:    fusion.cast %x : f64[n]
// CHECK-NEXT:    fusion.copy %x : bf16[n]
// CHECK-NEXT:    fusion.return
fusion.func @lossless(%x: bf16[n]) -> (f64[n], bf16[n]) {
  %wide = fusion.cast %x : f32[n]
  %wider = fusion.cast %wide : f64[n]
  %back = fusion.cast %wide : bf16[n]
  fusion.return %wider, %back
}

// -----
// CHECK-LABEL:   @lossy
// CHECK-COUNT-8:   fusion.cast
fusion.func @lossy(%x: f32[n], %h: f16[n], %i: i8[n]) -> (f32[n], f16[n], i32[n], f32[n]) {
  %rounded = fusion.cast %x : bf16[n]
  %a = fusion.cast %rounded : f32[n]
  %coarser = fusion.cast %h : bf16[n]
  %b = fusion.cast %coarser : f16[n]
  %unsigned = fusion.cast %i : u8[n]
  %c = fusion.cast %unsigned : i32[n]
  %whole = fusion.cast %x : i64[n]
  %d = fusion.cast %whole : f32[n]
  fusion.return %a, %b, %c, %d
}
