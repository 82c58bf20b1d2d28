// A kernel may take the memory of an input that is overwritable, but only as its last reader.
// RUN: fuser-opt %s -p bufferize | filecheck %s

// CHECK:      fusion.call @negate %kept :
// CHECK-NEXT: fusion.call @double %given :
// CHECK-NEXT: fusion.call @exp %given puts [0] into [0]
fusion.donated overwritable [1]
fusion.func @main(%kept: f32[4096], %given: f32[4096]) -> (f32[4096], f32[4096], f32[4096]) {
  %a = fusion.call @negate %kept : f32[4096]
  %b = fusion.call @double %given : f32[4096]
  %c = fusion.call @exp %given : f32[4096]
  fusion.return %a, %b, %c
}
fusion.func @negate(%x: f32[4096]) -> (f32[4096]) {
  %y = fusion.neg %x : f32[4096]
  fusion.return %y
}
fusion.func @double(%x: f32[4096]) -> (f32[4096]) {
  %y = fusion.add %x, %x : f32[4096]
  fusion.return %y
}
fusion.func @exp(%x: f32[4096]) -> (f32[4096]) {
  %y = fusion.exp %x : f32[4096]
  fusion.return %y
}
