// Each layer of a model counts its calls. Nothing needs the counts, so they wait for each other.
// RUN: fuser-opt %s -p batch-calls | filecheck %s

// CHECK-COUNT-4: fusion.call @layer
// CHECK-NEXT:    fusion.call @batch0 %a, %b, %c, %d batch
fusion.func @main(%x: f32[1], %a: i64, %b: i64, %c: i64, %d: i64) -> (f32[1]) {
  %x0 = fusion.call @layer %x, %a : f32[1]
  %count0 = fusion.call @count %a puts [0] into [0] : i64
  %x1 = fusion.call @layer %x0, %b : f32[1]
  %count1 = fusion.call @count %b puts [0] into [0] : i64
  %x2 = fusion.call @layer %x1, %c : f32[1]
  %count2 = fusion.call @count %c puts [0] into [0] : i64
  %x3 = fusion.call @layer %x2, %d : f32[1]
  %count3 = fusion.call @count %d puts [0] into [0] : i64
  fusion.return %x3
}

fusion.func @layer(%x: f32[1], %count: i64) -> (f32[1]) {
  %step = fusion.cast %count : f32
  %y = fusion.add %x, %step : f32[1]
  fusion.return %y
}

fusion.func @count(%count: i64) -> (i64) {
  %one = fusion.constant 1 : i64
  %next = fusion.add %count, %one : i64
  fusion.return %next
}
