// RUN: fuser-opt %s --split-input-file -p narrow-updates | filecheck %s

// CHECK-LABEL: @scatter_into_a_row
// CHECK-NEXT:    %[[ALL:.*]] = fusion.scatter %x, %k, %at dims [0] view f32[8] strides [1] offset 24 : f32[4, 8]
// CHECK-NEXT:    fusion.update %x, %[[ALL]]
fusion.func @scatter_into_a_row(%x: f32[4, 8], %k: f32[2], %at: i64[2]) -> () {
  %rows = fusion.slice %x start [3, 0] step [1, 1] : f32[1, 8]
  %row = fusion.reshape %rows : f32[8]
  %new = fusion.scatter %row, %k, %at dims [0] : f32[8]
  %back = fusion.reshape %new : f32[1, 8]
  %all = fusion.insert_slice %x, %back start [3, 0] step [1, 1] : f32[4, 8]
  %done = fusion.update %x, %all : f32[4, 8]
  fusion.return
}

// -----
// CHECK-LABEL: @slice_of_a_transpose
// CHECK-NEXT:    %[[ALL:.*]] = fusion.scatter %x, %k dims [] view f32[7, 4] strides [1, 8] offset 1 : f32[4, 8]
// CHECK-NEXT:    fusion.update %x, %[[ALL]]
fusion.func @slice_of_a_transpose(%x: f32[4, 8], %k: f32[7, 4]) -> () {
  %t = fusion.permute %x dims [1, 0] : f32[8, 4]
  %new = fusion.insert_slice %t, %k start [1, 0] step [1, 1] : f32[8, 4]
  %all = fusion.permute %new dims [1, 0] : f32[4, 8]
  %done = fusion.update %x, %all : f32[4, 8]
  fusion.return
}

// -----
// The changed row goes back to another place, so it has to be written there.
// CHECK-LABEL: @put_back_elsewhere
// CHECK:         fusion.scatter %x, %{{.*}} dims [] view f32[1, 8] strides [8, 1] : f32[4, 8]
fusion.func @put_back_elsewhere(%x: f32[4, 8], %k: f32[1, 2]) -> () {
  %row = fusion.slice %x start [3, 0] step [1, 1] : f32[1, 8]
  %new = fusion.insert_slice %row, %k start [0, 0] step [1, 1] : f32[1, 8]
  %all = fusion.insert_slice %x, %new start [0, 0] step [1, 1] : f32[4, 8]
  %done = fusion.update %x, %all : f32[4, 8]
  fusion.return
}

// -----
// CHECK-LABEL: @computed_destination
// CHECK-NOT:     fusion.scatter
fusion.func @computed_destination(%x: f32[4, 8], %k: f32[1, 8]) -> () {
  %y = fusion.neg %x : f32[4, 8]
  %all = fusion.insert_slice %y, %k start [3, 0] step [1, 1] : f32[4, 8]
  %done = fusion.update %x, %all : f32[4, 8]
  fusion.return
}

// -----
// CHECK-LABEL: @call_on_a_row
// CHECK-NEXT:    %[[ALL:.*]] = fusion.opaque "my.fill.default" %x arguments "view(x0, [8], [1], 24)" into [0] : f32[4, 8]
// CHECK-NEXT:    fusion.update %x, %[[ALL]]
fusion.func @call_on_a_row(%x: f32[4, 8]) -> () {
  %row = fusion.alias %x : f32[8] offset 24
  %new = fusion.opaque "my.fill.default" %row arguments "x0" into [0] : f32[8] offset 24
  %back = fusion.reshape %new : f32[1, 8]
  %all = fusion.insert_slice %x, %back start [3, 0] step [1, 1] : f32[4, 8]
  %done = fusion.update %x, %all : f32[4, 8]
  fusion.return
}

// -----
// The copy only asks for the layout that the input has anyway.
// CHECK-LABEL: @idle_copy
// CHECK-NEXT:    %[[ALL:.*]] = fusion.scatter %x, %k
// CHECK-NEXT:    fusion.opaque "aten.sum.default" %[[ALL]]
// CHECK-NEXT:    fusion.update %x, %[[ALL]]
fusion.func @idle_copy(%x: f32[4, 8], %k: f32[1, 8]) -> (f32) {
  %all = fusion.insert_slice %x, %k start [3, 0] step [1, 1] : f32[4, 8]
  %stored = fusion.copy %all : f32[4, 8] strides [8, 1]
  %sum = fusion.opaque "aten.sum.default" %stored arguments "x0" : f32
  %done = fusion.update %x, %stored : f32[4, 8]
  fusion.return %sum
}
