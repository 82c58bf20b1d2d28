// RUN: not fuser-opt %s --split-input-file -p propagate-shardings,partition 2>&1 | filecheck %s

// CHECK: f32[4] sharded [split 0] needs a fusion.mesh
fusion.func @f(%x: f32[4] sharded [split 0]) -> () {
  fusion.return
}

// -----
// CHECK: expected 2 placements, one for each axis of the mesh
fusion.mesh [2, 2]
fusion.func @f(%x: f32[4] sharded [split 0]) -> () {
  fusion.return
}

// -----
// CHECK: a tensor of rank 1 cannot be split 1
fusion.mesh [2]
fusion.func @f(%x: f32[4] sharded [split 1]) -> () {
  fusion.return
}

// -----
// CHECK: expected replicated, split or partial
fusion.mesh [2]
fusion.func @f(%x: f32[4] sharded [0]) -> () {
  fusion.return
}

// -----
// CHECK: fusion.mesh: expected 2 different ranks
fusion.mesh [2] ranks [1, 1]

// -----
// CHECK: a module has at most one mesh
fusion.mesh [2]
fusion.mesh [4]

// -----
// CHECK: input 0: dimension 0 does not split evenly into 2 parts, since its size is 5
fusion.mesh [2]
fusion.func @f(%x: f32[5] sharded [split 0]) -> () {
  fusion.return
}

// -----
// CHECK: a second split of a dimension needs the first's shards as its blocks
fusion.mesh [2, 2]
fusion.func @f(%x: f32[8] sharded [split 0, split 0]) -> () {
  fusion.return
}

// -----
// CHECK: fusion.all_reduce: expected a fusion.mesh with `at`
fusion.mesh [2]
fusion.func @f(%x: f32[4]) -> (f32[4]) {
  %y = fusion.all_reduce sum %x over [0] : f32[4]
  fusion.return %y
}

// -----
// CHECK: fusion.all_to_all: expected a first dimension of size 2, got f32[4]
fusion.mesh [2] at [r]
fusion.func @f(%x: f32[4], %r: i64 scalar = r) -> (f32[4]) {
  %y = fusion.all_to_all %x over [0] : f32[4]
  fusion.return %y
}

// -----
// CHECK: fusion.all_gather: expected ascending axes of a mesh of rank 1, got [1]
fusion.mesh [2] at [r]
fusion.func @f(%x: f32[4], %r: i64 scalar = r) -> (f32[2, 4]) {
  %y = fusion.all_gather %x over [1] : f32[2, 4]
  fusion.return %y
}
