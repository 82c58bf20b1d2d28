// RUN: fuser-opt %s --split-input-file -p propagate-layouts,segment | filecheck %s

// CHECK-LABEL: @normalize_rows
// CHECK-NEXT:    fusion.call @segment0 %x
// CHECK-NEXT:    fusion.return
fusion.func @normalize_rows(%x: f32[4096, 1024]) -> (f32[4096, 1024]) {
  %sum = fusion.sum %x dims [1] : f32[4096]
  %sums = fusion.broadcast %sum dims [0] : f32[4096, expanded 1024]
  %y = fusion.div %x, %sums : f32[4096, 1024]
  fusion.return %y
}

// -----
// One block would have to do all the work, so the graph is cut after the sum.
// CHECK-LABEL: @normalize_all
// CHECK-NEXT:    %[[SUM:.*]] = fusion.call @segment0 %x : f32
// CHECK-NEXT:    fusion.call @segment1 {{.*}}%[[SUM]]
// CHECK-NEXT:    fusion.return
fusion.func @normalize_all(%x: f32[8192, 8192]) -> (f32[8192, 8192]) {
  %sum = fusion.sum %x dims [0, 1] : f32
  %y = fusion.div %x, %sum : f32[8192, 8192]
  fusion.return %y
}

// -----
// CHECK-LABEL: @asked_for
// CHECK-NEXT:    fusion.call @segment0
// CHECK-NEXT:    fusion.call @segment1
// CHECK-NEXT:    fusion.return
fusion.func @asked_for(%x: f32[64]) -> (f32[64]) {
  %a = fusion.exp %x : f32[64]
  %b = fusion.boundary %a : f32[64]
  %y = fusion.sin %b : f32[64]
  fusion.return %y
}
