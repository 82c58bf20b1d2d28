// A product may load an input early if nothing writes it, and a kernel of ours has run before.
// RUN: fuser-opt %s --split-input-file -p stream-products,segment,bufferize,mark-settled | filecheck %s

// CHECK-LABEL: @second
// CHECK-NEXT:    fusion.call @segment0 {{[^[]*}} : f32
// CHECK-NEXT:    fusion.call @segment1 %second, %h settled [0]
fusion.func @second(%x: f32[1, 512], %first: f32[1024, 512], %second: f32[256, 1024]) -> (f32[1, 256]) {
  %h = fusion.library linear %x, %first : f32[1, 1024]
  %y = fusion.library linear %h, %second : f32[1, 256]
  fusion.return %y
}

// -----
// CHECK-LABEL: @written
// CHECK:         fusion.call @segment1 %second, %h settled []
// CHECK-NOT:     settled
fusion.func @written(%x: f32[1, 512], %first: f32[1024, 512], %second: f32[256, 1024], %new: f32[256, 1024]) -> (f32[1, 256]) {
  %h = fusion.library linear %x, %first : f32[1, 1024]
  %y = fusion.library linear %h, %second : f32[1, 256]
  %negated = fusion.neg %new : f32[256, 1024]
  %done = fusion.update %second, %negated : f32[256, 1024]
  fusion.return %y
}

// -----
// CHECK-LABEL: @fenced
// CHECK-NOT:     settled
fusion.func @fenced(%x: f32[1, 512], %first: f32[1024, 512], %second: f32[256, 1024]) -> (f32[1, 256]) {
  %h = fusion.library linear %x, %first : f32[1, 1024]
  fusion.opaque "streams.wait_event.default" arguments "0, 1" fence
  %y = fusion.library linear %h, %second : f32[1, 256]
  fusion.return %y
}
