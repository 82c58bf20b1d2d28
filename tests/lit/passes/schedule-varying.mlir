// RUN: fuser-opt %s -p fusion-to-gpu --split-input-file | filecheck %s

// Rows of 1,024 floats get a kernel for all lengths from 513 to 2,048, odd ones too.
// CHECK:      varying_by [n = 1]
// CHECK-NEXT: fusion.guard m >= 528
// CHECK-NEXT: fusion.guard n >= 512
// CHECK-NEXT: fusion.guard m*n <=
// CHECK-NEXT: fusion.guard n <= 2051
// CHECK-NEXT: fusion.func
fusion.hint [m = 4096, n = 1024] varying_by [n = 1]
fusion.func @main(%x: f32[m, n]) -> (f32[m]) {
  %y = fusion.sum %x dims [1] : f32[m]
  fusion.return %y
}

// -----
// Lengths that have all been multiples of 8 need no peeling.
// CHECK:     varying_by [n = 8]
// CHECK:     fusion.guard n mod 4 == 0
// CHECK:     fusion.func
fusion.hint [m = 4096, n = 1024] varying_by [n = 8]
fusion.func @main(%x: f32[m, n]) -> (f32[m]) {
  %y = fusion.sum %x dims [1] : f32[m]
  fusion.return %y
}
