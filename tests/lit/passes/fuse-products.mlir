// A product joins the kernel that reads it, where the cost model expects a gain.
// RUN: fuser-opt %s --split-input-file -p segment,fuse-products | filecheck %s
// RUN: fuser-opt %s --split-input-file -p 'segment,fuse-products{matmul=generated}' | filecheck %s --check-prefix ALL
// RUN: fuser-opt %s --split-input-file -p 'segment,fuse-products{matmul=library}' | filecheck %s --check-prefix NONE

// NONE-NOT: fusion.contract
// ALL-NOT:  fusion.library
// ALL-NOT:  "aten.mm.default"

// CHECK-LABEL: @residual
// CHECK-NEXT:    %y = fusion.call @product0 %x, %w, %r
// CHECK-NOT:   @segment0
// CHECK:       fusion.func @product0
// CHECK-NEXT:    %[[T:.*]] = fusion.permute %w dims [1, 0]
// CHECK-NEXT:    %[[P:.*]] = fusion.contract %x, %[[T]] : f32[8192, 4096]
// CHECK:         fusion.add %[[P]],
fusion.func @residual(%x: bf16[8192, 512], %w: bf16[4096, 512], %r: bf16[8192, 4096]) -> (bf16[8192, 4096]) {
  %h = fusion.library linear %x, %w : bf16[8192, 4096]
  %wide = fusion.cast %h : f32[8192, 4096]
  %other = fusion.cast %r : f32[8192, 4096]
  %sum = fusion.add %wide, %other : f32[8192, 4096]
  %y = fusion.cast %sum : bf16[8192, 4096]
  fusion.return %y
}

// -----
// A product that is needed elsewhere too becomes one more result, and its alias moves after the call.
// CHECK-LABEL: @saved
// CHECK-NEXT:    %y, %h = fusion.call @product0 %x, %w
// CHECK-NEXT:    %t = fusion.alias %h
fusion.func @saved(%x: bf16[8192, 512], %w: bf16[512, 4096]) -> (bf16[8192, 4096], bf16[4096, 8192] strides [1, 4096]) {
  %h = fusion.opaque "aten.mm.default" %x, %w arguments "x0, x1" : bf16[8192, 4096]
  %t = fusion.alias %h : bf16[4096, 8192] strides [1, 4096]
  %y = fusion.relu %h : bf16[8192, 4096]
  fusion.return %y, %t
}

// -----
// CHECK-LABEL: @small
// CHECK-NEXT:    fusion.library matmul
fusion.func @small(%x: bf16[64, 64]) -> (bf16[64, 64]) {
  %h = fusion.library matmul %x, %x : bf16[64, 64]
  %y = fusion.relu %h : bf16[64, 64]
  fusion.return %y
}

// -----
// The reader waits for a call that needs the product.
// CHECK-LABEL: @needed_between
// CHECK-NEXT:    "aten.mm.default"
fusion.func @needed_between(%x: bf16[8192, 512], %w: bf16[512, 4096]) -> (bf16[8192, 4096]) {
  %h = fusion.opaque "aten.mm.default" %x, %w arguments "x0, x1" : bf16[8192, 4096]
  %c = fusion.opaque "aten.cumsum.default" %h arguments "x0, 1" : bf16[8192, 4096]
  %y = fusion.mul %h, %c : bf16[8192, 4096]
  fusion.return %y
}

// -----
// CHECK-LABEL: @fenced
// CHECK-NEXT:    "aten.mm.default"
fusion.func @fenced(%x: bf16[8192, 512], %w: bf16[512, 4096]) -> (bf16[8192, 4096]) {
  %h = fusion.opaque "aten.mm.default" %x, %w arguments "x0, x1" : bf16[8192, 4096]
  fusion.opaque "aten._print.default" arguments "'here'" fence
  %y = fusion.relu %h : bf16[8192, 4096]
  fusion.return %y
}

// -----
// Fused, the large factor would still be alive when both results are written.
// CHECK-LABEL: @peak
// CHECK:         "aten.mm.default"
fusion.func @peak(%x: bf16[65536, 512], %w: bf16[512, 512]) -> (bf16[65536, 512], bf16[65536, 512]) {
  %a = fusion.opaque "aten.cumsum.default" %x arguments "x0, 1" : bf16[65536, 512]
  %h = fusion.opaque "aten.mm.default" %a, %w arguments "x0, x1" : bf16[65536, 512]
  %y = fusion.relu %h : bf16[65536, 512]
  fusion.return %y, %h
}

// -----
// A pointwise kernel that only writes the left factor becomes a prologue.
// CHECK-LABEL: @prologue
// CHECK-NEXT:    fusion.call @product0 %x, %w
// CHECK-NOT:   @segment0
// CHECK:         %[[A:.*]] = fusion.relu %x
// CHECK-NEXT:    fusion.contract %[[A]], %w
fusion.func @prologue(%x: bf16[65536, 1024], %w: bf16[1024, 256]) -> (bf16[65536, 256]) {
  %a = fusion.relu %x : bf16[65536, 1024]
  %y = fusion.library matmul %a, %w : bf16[65536, 256]
  fusion.return %y
}

// -----
// CHECK-LABEL: @allowed_tf32
// CHECK:         fusion.contract %x, %w : f32[65536, 256]
fusion.allow_tf32
fusion.func @allowed_tf32(%x: f32[65536, 256], %w: f32[256, 256] strides [1, 256]) -> (f32[65536, 256]) {
  %h = fusion.library matmul %x, %w : f32[65536, 256]
  %y = fusion.relu %h : f32[65536, 256]
  fusion.return %y
}
