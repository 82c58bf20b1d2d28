// RUN: fuser-opt %s -p concretize | filecheck %s
// RUN: fuser-opt %s | filecheck %s --check-prefix KEPT

// KEPT:        fusion.let [t = max(n - 1, 0), u = max(t - 1, 0)]
// CHECK-NOT:   fusion.let
// CHECK-LABEL: @cropped_twice(%x: f32[n]) -> (f32[n - 2])
fusion.hint [n = 9]
fusion.let [t = max(n - 1, 0), u = max(t - 1, 0)]
fusion.func @cropped_twice(%x: f32[n]) -> (f32[u]) {
  %a = fusion.slice %x start [min(n, 1)] step [1] : f32[t]
  %b = fusion.slice %a start [min(t, 1)] step [1] : f32[u]
  fusion.return %b
}
