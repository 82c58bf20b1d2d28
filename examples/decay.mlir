// Halves four tensors of different shapes in place.
fusion.func @main(%a: f32[64, 32], %b: f32[64], %c: f32[7, 5], %d: f32[3]) -> () {
  %keep = fusion.constant 0.5 : f32
  %new_a = fusion.mul %a, %keep : f32[64, 32]
  %new_b = fusion.mul %b, %keep : f32[64]
  %new_c = fusion.mul %c, %keep : f32[7, 5]
  %new_d = fusion.mul %d, %keep : f32[3]
  %0 = fusion.update %a, %new_a : f32[64, 32]
  %1 = fusion.update %b, %new_b : f32[64]
  %2 = fusion.update %c, %new_c : f32[7, 5]
  %3 = fusion.update %d, %new_d : f32[3]
  fusion.return
}
