// RUN: fuser-opt %s --split-input-file -p fold-views | filecheck %s

// CHECK-LABEL: @pairs
// CHECK-NEXT:    fusion.reshape %x : f32[3, 80]
// CHECK-NEXT:    fusion.slice %x start [3, 0] step [4, 1] : f32[2, 20]
// CHECK-NEXT:    fusion.return %{{.*}}, %x, %{{.*}}
fusion.func @pairs(%x: f32[12, 20]) -> (f32[3, 80], f32[12, 20], f32[2, 20]) {
  %a = fusion.reshape %x : f32[3, 4, 20]
  %b = fusion.reshape %a : f32[3, 80]
  %c = fusion.permute %x dims [1, 0] : f32[20, 12]
  %d = fusion.permute %c dims [1, 0] : f32[12, 20]
  %e = fusion.slice %x start [1, 0] step [2, 1] : f32[5, 20]
  %f = fusion.slice %e start [1, 0] step [2, 1] : f32[2, 20]
  fusion.return %b, %d, %f
}

// -----
// The shape comes back, but the order of the elements does not.
// CHECK-LABEL: @reordered
// CHECK-NEXT:    %a = fusion.permute %x
// CHECK-NEXT:    %b = fusion.reshape %a
fusion.func @reordered(%x: f32[2, 3]) -> (f32[2, 3]) {
  %a = fusion.permute %x dims [1, 0] : f32[3, 2]
  %b = fusion.reshape %a : f32[2, 3]
  fusion.return %b
}
