// RUN: fuser-opt %s -p reverse-scans | filecheck %s

// CHECK: %y = fusion.scan sum %x dim 0 reverse : f32[8]
// A gather at other places is no flip.
// CHECK: fusion.scan sum %moved dim 0 : f32[8]
fusion.func @main(%x: f32[8], %index: i64[8]) -> (f32[8], f32[8]) {
  %i = fusion.iota : i64[8]
  %last = fusion.constant 7 : i64
  %mirror = fusion.sub %last, %i : i64[8]
  %flipped = fusion.gather %x, %mirror dim 0 : f32[8]
  %s = fusion.scan sum %flipped dim 0 : f32[8]
  %y = fusion.gather %s, %mirror dim 0 : f32[8]
  %moved = fusion.gather %x, %index dim 0 : f32[8]
  %t = fusion.scan sum %moved dim 0 : f32[8]
  %z = fusion.gather %t, %mirror dim 0 : f32[8]
  fusion.return %y, %z
}
