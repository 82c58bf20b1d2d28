// RUN: fuser-opt %s -p lay-out-calls,mark-aliases | filecheck %s

// The heads are split off and merged again by views alone.
// CHECK:      fusion.library sdpfa_fwd {{.*}} : f32[2, 4, 6, 8] strides [192, 8, 32, 1], f32[2, 4, 6],
// CHECK-NEXT: fusion.alias {{.*}} : f32[2, 6, 32]
fusion.func @main(%x: f32[2, 6, 4, 8]) -> (f32[2, 6, 32]) {
  %q = fusion.permute %x dims [0, 2, 1, 3] : f32[2, 4, 6, 8]
  %out, %sums, %seed, %offset = fusion.library sdpfa_fwd %q, %q, %q : f32[2, 4, 6, 8], f32[2, 4, 6], u64[2], u64
  %back = fusion.permute %out dims [0, 2, 1, 3] : f32[2, 6, 4, 8]
  %y = fusion.reshape %back : f32[2, 6, 32]
  fusion.return %y
}
