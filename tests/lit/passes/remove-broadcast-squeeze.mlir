// RUN: fuser-opt %s --split-input-file -p remove-broadcast-squeeze | filecheck %s

// CHECK-LABEL: @cancel
// CHECK-NEXT:    fusion.return %x, %x
fusion.func @cancel(%x: f32[m, 1]) -> (f32[m, 1], f32[m, 1]) {
  %wide = fusion.broadcast %x dims [1, 2] : f32[expanded 4, m, 1]
  %first = fusion.slice %wide start [0, 0, 0] step [1, 1, 1] : f32[1, m, 1]
  %a = fusion.reshape %first : f32[m, 1]
  %flat = fusion.reshape %x : f32[m]
  %b = fusion.broadcast %flat dims [0] : f32[m, 1]
  fusion.return %a, %b
}

// -----
// CHECK-LABEL: @merge
// CHECK-NEXT:    fusion.broadcast %x dims [0] : f32[m, expanded 4]
// CHECK-NEXT:    fusion.return
fusion.func @merge(%x: f32[m]) -> (f32[m, expanded 4]) {
  %wide = fusion.broadcast %x dims [0] : f32[m, 1, expanded 4]
  %y = fusion.reshape %wide : f32[m, expanded 4]
  fusion.return %y
}

// -----
// Neither a reshape that merges the new dimension nor a slice of the old one is a squeeze.
// CHECK-LABEL: @not_squeezes
// CHECK-NEXT:    %wide = fusion.broadcast %x
// CHECK-NEXT:    %a = fusion.reshape %wide
// CHECK-NEXT:    %b = fusion.slice %wide
fusion.func @not_squeezes(%x: f32[3]) -> (f32[12], f32[1, 4]) {
  %wide = fusion.broadcast %x dims [0] : f32[3, expanded 4]
  %a = fusion.reshape %wide : f32[12]
  %b = fusion.slice %wide start [1, 0] step [1, 1] : f32[1, 4]
  fusion.return %a, %b
}
