// The first output launches nothing, and one kernel with 16-byte loads makes the second.
// RUN: fuser-opt %s --split-input-file -p fusion-to-gpu | filecheck %s

// CHECK-LABEL: @as_a_view
// CHECK:         cuda.launch
// CHECK-NOT:     cuda.launch
// CHECK:         fusion.return %x, %
// CHECK-NOT:     memref.load %x[
// CHECK:         vector.load %x[%{{.*}}] : memref<?xi64>, vector<2xi64>
// CHECK-NOT:     memref.load %x[
fusion.hint [m = 4, n = 1024]
fusion.func @as_a_view(%x: i64[m, n]) -> (i64[m*n/1024, 1024], i64[m]) {
  %zero = fusion.constant 0 : i64
  %one = fusion.constant 1 : i64
  %view = fusion.reshape %x : i64[m*n/1024, 1024]
  %is_token = fusion.ne %x, %zero : i1[m, n]
  %tokens = fusion.cast %is_token : i64[m, n]
  %count = fusion.sum %tokens dims [1] : i64[m]
  %last = fusion.sub %count, %one : i64[m]
  fusion.return %view, %last
}

// -----
// CHECK-LABEL: @as_itself
// CHECK:         cuda.launch
// CHECK-NEXT:    fusion.return %x, %
// CHECK:         vector.load %x[%{{.*}}] : memref<?xi32>, vector<4xi32>
fusion.hint [m = 4, n = 1024]
fusion.func @as_itself(%x: i32[m, n]) -> (i32[m, n], i64[m]) {
  %zero = fusion.constant 0 : i32
  %one = fusion.constant 1 : i64
  %is_token = fusion.ne %x, %zero : i1[m, n]
  %tokens = fusion.cast %is_token : i64[m, n]
  %count = fusion.sum %tokens dims [1] : i64[m]
  %last = fusion.sub %count, %one : i64[m]
  fusion.return %x, %last
}
