// RUN: fuser-opt %s --split-input-file -p propagate-shardings,partition | filecheck %s
// RUN: fuser-opt %s --split-input-file -p fusion-to-gpu | fuser-opt --split-input-file | filecheck %s --check-prefix=GPU

// CHECK:       fusion.mesh [2] at [rank_0]
// CHECK:       fusion.hint [m = 4, n_local = 3]
// CHECK-LABEL: @row_norms(%x: f32[m, n_local], %rank: i64 scalar = rank_0) -> (f32[m])
// CHECK-NEXT:    %squares = fusion.mul %x, %x : f32[m, n_local]
// CHECK-NEXT:    %s = fusion.sum %squares dims [1] : f32[m]
// CHECK-NEXT:    [[WHOLE:%.*]] = fusion.all_reduce sum %s over [0] : f32[m]
// CHECK-NEXT:    %y = fusion.sqrt [[WHOLE]] : f32[m]
// GPU-LABEL: @row_norms
// GPU-NEXT:    fusion.alloc
// GPU-NEXT:    cuda.launch
// GPU-NEXT:    fusion.all_reduce sum
// GPU-NEXT:    fusion.alloc
// GPU-NEXT:    cuda.launch
// GPU-NEXT:    fusion.return
fusion.mesh [2]
fusion.hint [m = 4, n = 6]
fusion.func @row_norms(%x: f32[m, n] sharded [split 1]) -> (f32[m]) {
  %squares = fusion.mul %x, %x : f32[m, n]
  %s = fusion.sum %squares dims [1] : f32[m]
  %y = fusion.sqrt %s : f32[m]
  fusion.return %y
}

// -----
// CHECK-LABEL: @every_change
// CHECK-NEXT:    [[STACK:%.*]] = fusion.all_gather %rows over [0] : f32[4, 2, 12]
// CHECK-NEXT:    fusion.reshape [[STACK]] : f32[8, 12]
// CHECK-NEXT:    fusion.reshape %other : f32[2, 4, 3]
// CHECK-NEXT:    fusion.permute {{.*}} dims [1, 0, 2] : f32[4, 2, 3]
// CHECK-NEXT:    fusion.all_to_all {{.*}} over [0] : f32[4, 2, 3]
// CHECK-NEXT:    fusion.reshape {{.*}} : f32[8, 3]
// CHECK-NEXT:    fusion.reshape %terms : f32[4, 2]
// CHECK-NEXT:    fusion.reduce_scatter max {{.*}} over [0] : f32[2]
// CHECK-NEXT:    fusion.slice %whole start [2*rank_0] step [1] : f32[2]
fusion.mesh [4]
fusion.func @every_change(%rows: f32[8, 12] sharded [split 0], %other: f32[8, 12] sharded [split 0], %terms: f32[8] sharded [partial max], %whole: f32[8])
    -> (f32[8, 12] sharded [replicated], f32[8, 12] sharded [split 1], f32[8] sharded [split 0], f32[8] sharded [split 0]) {
  fusion.return %rows, %other, %terms, %whole
}

// -----
// What is expanded travels once, and a sum over both axes is one collective.
// CHECK-LABEL: @little_traffic
// CHECK:         fusion.all_gather {{.*}} over [1] : f32[2, 1, 4]
// CHECK:         fusion.all_reduce sum %total over [0, 1] : f32
fusion.mesh [2, 2]
fusion.func @little_traffic(%x: f32[4, 8] sharded [split 0, split 1], %bias: f32[expanded 100, 8] sharded [replicated, split 1])
    -> (f32[100, 8] sharded [replicated, replicated], f32) {
  %total = fusion.sum %x dims [0, 1] : f32
  fusion.return %bias, %total
}

// -----
// CHECK-LABEL: @moments
// CHECK-NEXT:    fusion.welford %x dims [1] : f32[3], f32[3]
// CHECK-COUNT-2: fusion.all_gather {{.*}} over [0] : f32[2, 3]
// CHECK-NEXT:    fusion.welford {{.*}} dims [0] : f32[3], f32[3]
// CHECK:         fusion.size 500
// GPU-LABEL: @moments
// GPU:         fusion.all_gather %{{.*}}, %{{.*}} over [0]
// GPU-NOT:     fusion.all_gather
// GPU:         fusion.return
fusion.mesh [2]
fusion.func @moments(%x: f32[3, 1000] sharded [split 1]) -> (f32[3], f32[3]) {
  %mean, %squares = fusion.welford %x dims [1] : f32[3], f32[3]
  fusion.return %mean, %squares
}

// -----
// Each rank picks what it holds, and adds -0.0 for the rest.
// CHECK-LABEL: @lookup
// CHECK:         [[PICKED:%.*]] = fusion.gather %table, {{.*}} dim 0 : f32[3]
// CHECK-NEXT:    [[ZERO:%.*]] = fusion.constant -0.0 : f32
// CHECK-NEXT:    %y = fusion.where {{.*}}, [[PICKED]], [[ZERO]]
// CHECK-NEXT:    fusion.all_reduce sum %y over [0] : f32[3]
fusion.mesh [2]
fusion.func @lookup(%table: f32[1000] sharded [split 0], %index: i64[3]) -> (f32[3]) {
  %y = fusion.gather %table, %index dim 0 : f32[3]
  fusion.return %y
}
