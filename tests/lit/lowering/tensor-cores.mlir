// The four steps from a scheduled product to instructions. Each level parses again.
// RUN: fuser-opt %s -p lower-to-gpu | fuser-opt | filecheck %s --check-prefix TILES
// RUN: fuser-opt %s -p lower-to-gpu | fuser-opt -p pipeline-loads | filecheck %s --check-prefix RINGS
// RUN: fuser-opt %s -p lower-to-gpu,pipeline-loads | fuser-opt -p specialize-warps | filecheck %s --check-prefix ROLES
// RUN: fuser-opt %s -p fusion-to-gpu --print-op-generic | fuser-opt | filecheck %s --check-prefix PTX
// RUN: fuser-opt %s -p fusion-to-gpu -t 'cuda{prelude=false}' | filecheck %s --check-prefix CUDA
// RUN: not fuser-opt %s -p lower-to-gpu,lower-tiles 2>&1 | filecheck %s --check-prefix EARLY
// RUN: fuser-run %s --check

// Both blocks of a cluster want the same tile of %w, so its box is half of that. The rows of
// %x end within a tile, so its boxes are small.
// TILES:      %x_map = ptx.tensor_map %x, {{.*}} box [64, 32]
// TILES:      %w_map = ptx.tensor_map %w, {{.*}} box [64, 32]
// TILES:      scf.for %tiles
// TILES:        scf.for %step
// TILES:          %[[A:.*]] = tile.load %[[RING:\w+]], %x_map, {{.*}} ragged rows : memref<1x64x64xbf16, 3 : i64>
// TILES-NEXT:     %[[B:.*]] = tile.load %[[RING]], %w_map, {{.*}} multicast ragged panels
// TILES:          tile.mma %sums, %{{\w+}}, %[[A]], %{{\w+}}, %[[B]], %{{\w+}} rhs_transposed
// TILES:        %[[R:.*]] = tile.load %{{\w+}}, %r_map
// TILES:        tile.read %{{\w+}}, %{{\w+}}, %[[R]]
// TILES:        tile.store %{{\w+}}, %y_map
// TILES:      } {tile.teams = 2 : i64}

// A step releases the stage of the step before it.
// RINGS:      scf.for %step
// RINGS:        tile.reserve %[[RING:\w+]] bytes 16384
// RINGS-NEXT:   tile.copy %[[RING]], %x_map, {{.*}} offset 0
// RINGS-NEXT:   tile.copy %[[RING]], %w_map, {{.*}} offset 8192 multicast
// RINGS-NEXT:   tile.await %[[RING]]
// RINGS-NEXT:   tile.advance %[[RING]]
// RINGS:        ptx.wgmma_fence
// RINGS-NEXT:   tile.mma
// RINGS-NEXT:   ptx.wgmma_commit
// RINGS-NEXT:   ptx.wgmma_wait pending 1
// RINGS:          tile.release %[[RING]] behind 2
// RINGS:      ptx.wgmma_wait %{{\w+}} pending 0
// RINGS-NEXT: tile.release %[[RING]] behind 1
// RINGS:      tile.read
// RINGS-NEXT: ptx.proxy_fence
// RINGS-NEXT: ptx.warp_sync
// RINGS-NEXT: tile.release %{{\w+}} behind 1

// Each ring has a producer, and the teams take turns with each.
// ROLES:      ptx.setmaxnreg 40
// ROLES:      tile.copy %{{\w+}}, %w_map
// ROLES-NOT:  tile.await
// ROLES:      tile.copy %{{\w+}}, %r_map
// ROLES-NOT:  tile.await
// ROLES:      ptx.setmaxnreg 232 grow
// ROLES-NOT:  tile.copy
// ROLES:      scf.for %tiles
// ROLES:        ptx.barrier %{{\w+}} threads 256{{$}}
// ROLES-NEXT:   scf.for %step
// ROLES:          tile.mma
// ROLES:        ptx.barrier %{{\w+}} threads 256 arrive
// ROLES-NEXT:   ptx.wgmma_wait %{{\w+}} pending 0
// ROLES:        tile.store
// ROLES:      } else {
// ROLES-NEXT:   scf.for %step
// ROLES-NEXT:     tile.advance
// ROLES:      cuda.threads = 384

// A stage of the first ring is released by four warps in each of two blocks.
// PTX-NOT:     tile.
// PTX-COUNT-4: ptx.prefetch_map
// PTX:         ptx.mbarrier_init %empty, %{{\w+}} arrivals 8
// PTX:         ptx.mbarrier_init %empty_1, %{{\w+}} arrivals 4
// PTX:         ptx.cluster_sync
// PTX:         ptx.mbarrier_expect %full, %{{\w+}} bytes 16384
// PTX:         arith.select
// PTX:         ptx.tma_load %w_map, {{.*}} blocks 2
// PTX-COUNT-4: ptx.wgmma bf16 {{.*}} columns 64 rhs_transposed
// PTX:         ptx.ldmatrix
// PTX:         ptx.stmatrix
// PTX:         ptx.proxy_fence
// PTX:         ptx.tma_store %y_map
// PTX:         ptx.tma_store_wait pending 0

// CUDA: __cluster_dims__(2, 1, 1) __launch_bounds__(384, 1) product(
// CUDA: const __grid_constant__ TensorMap y_map_0) {
// CUDA: extern __shared__ __align__(1024) char shared[];
// CUDA: wgmma_n64_bf16<false, true>(

// EARLY: lower-tiles needs pipeline-loads to have run
fusion.func @main(%x: bf16[72, 136], %w: bf16[136, 72], %r: bf16[72, 72]) -> (bf16[72, 72]) {
  %y = fusion.alloc : bf16[72, 72]
  sched.launch @product %x, %w, %r, %y
  fusion.return %y
}
sched.kernel @product(%x: bf16[72, 136], %w: bf16[136, 72], %r: bf16[72, 72], %y: bf16[72, 72]) over [i = 72, j = 72] {
  %a = sched.load %x at i*136 + s : bf16
  %b = sched.load %w at s*72 + j : bf16
  %p = sched.contract %a, %b over [s = 136] : f32
  %rounded = fusion.cast %p : bf16
  %c = sched.load %r at i*72 + j : bf16
  %sum = fusion.add %rounded, %c : bf16
  sched.store %sum, %y at i*72 + j
  sched.split i by 128 into [pairs, both]
  sched.split both by 64 into [block, slab]
  sched.split slab by 16 into [warp, fragment]
  sched.split fragment by 8 into [half, quad]
  sched.split j by 64 into [tiles, panel]
  sched.split panel by 8 into [group, eight]
  sched.split eight by 2 into [lane, pair]
  sched.loops [pairs: grid, tiles: grid, block: cluster, warp: thread, quad: thread, lane: thread, group: unroll, half: unroll, pair: vector]
  sched.tensorize rows i columns j
  sched.persist 2 teams 2
  sched.place %a in shared ring 0 depth 2
  sched.place %b in shared ring 0 depth 2
  sched.place %c in shared ring 1 depth 1
  sched.place %y in shared depth 1
}
