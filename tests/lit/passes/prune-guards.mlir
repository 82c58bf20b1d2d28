// RUN: fuser-opt %s -p prune-guards --split-input-file | filecheck %s

// Quotients and common factors go, and of two limits the stricter stays.
// CHECK:      builtin.module {
// CHECK-NEXT:   fusion.guard m >= 2
// CHECK-NEXT:   fusion.guard n >= 3080
// CHECK-NEXT:   fusion.guard n <= 4096
// CHECK-NEXT:   fusion.guard m*n <= 500000
// CHECK-NEXT:   fusion.guard n mod 2 >= 1
// CHECK-NEXT:   fusion.func
fusion.guard m >= 2
fusion.guard n >= 2
fusion.guard n/8 >= 385
fusion.guard n/8 <= 512
fusion.guard (n + 1023)/1024 <= 4
fusion.guard 2*m*n <= 1000001
fusion.guard m <= 500000
fusion.guard n mod 8 >= 1
fusion.guard n mod 2 >= 1
fusion.func @main(%x: f32[m, n]) -> (f32[m, n]) {
  fusion.return %x
}

// -----
// A check stays, as it has a message. So does a guard that keeps a divisor positive, and one on a
// scalar, which may be negative.
// CHECK:      builtin.module {
// CHECK-NEXT:   fusion.check n >= 4
// CHECK-NEXT:   fusion.guard k >= 0
// CHECK-NEXT:   fusion.guard d >= 2
// CHECK-NEXT:   fusion.guard n mod d >= 1
// CHECK-NEXT:   fusion.func
fusion.check n >= 4 otherwise "too short"
fusion.guard n >= 2
fusion.guard k >= 0
fusion.guard d >= 2
fusion.guard n mod d >= 1
fusion.func @main(%x: f32[n, d], %k: i64 scalar = k) -> (f32[n, d]) {
  fusion.return %x
}
