// With 8-bit factors a step is twice as long, since a tile's rows still have 128 bytes.
// RUN: sed 's/bf16\[\(.\), k\]/f8e4m3[\1, k]/g; s/r : bf16/r : f8e4m3/; s/k = 200/k = 208/' %S/../../../examples/linear_relu.mlir > %t
// RUN: fuser-opt %t -p lower-to-gpu | filecheck %s --check-prefix TILES
// RUN: fuser-opt %t -p fusion-to-gpu | filecheck %s --check-prefix PTX

// TILES: %x_map = ptx.tensor_map %x, {{.*}} box [128, 128]
// TILES: %y_map = ptx.tensor_map %y, {{.*}} box [64, 16]
// TILES: %x_tile = tile.load {{.*}} : memref<1x128x128xf8E4M3FN, 3 : i64>

// PTX:      ptx.wgmma_fence
// PTX:      ptx.wgmma e4m3
// PTX:      ptx.wgmma e4m3
// PTX:      ptx.wgmma e4m3
// PTX:      ptx.wgmma e4m3
// PTX-NEXT: ptx.wgmma_commit
