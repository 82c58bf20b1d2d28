// RUN: fuser-opt %S/../../../examples/attention.mlir -p fusion-to-gpu --stop-after pipeline-chains | filecheck %s
// RUN: sed 's/h = 64, n = 4096/h = 2, n = 40/' %S/../../../examples/attention.mlir | fuser-opt -p fusion-to-gpu --stop-after schedule-chains | fuser-run - --check
// RUN: fuser-opt %S/../../../examples/attention.mlir -p fusion-to-gpu --stop-after schedule-chains | sed 's/ring 1 depth 2/ring 1 depth 1/' | not fuser-opt 2>&1 | filecheck %s --check-prefix SHALLOW

// SHALLOW: overlap and turns need two stages

// Nothing waits between the outer product of one step and the inner product of the next.
// CHECK:      scf.for %step
// CHECK:      %k_tile = tile.await %[[KEYS:\w+]]
// CHECK:      tile.mma %scores
// CHECK-NEXT: ptx.wgmma_commit
// CHECK:      ptx.barrier %{{.*}} threads 256 arrive
// CHECK:      ptx.wgmma_wait %scores, %sums pending 0
// CHECK:      tile.release %[[VALUES:\w+]] behind 1
// CHECK:      tile.release %[[KEYS]] behind 1
// CHECK:      %v_tile = tile.await %[[VALUES]] :
// CHECK:      ptx.wgmma_fence %sums, %[[WEIGHTS:.*]]
// CHECK-NEXT: tile.chain %sums, %[[WEIGHTS]], %v_tile rhs_transposed
// CHECK-NEXT: ptx.wgmma_commit
// CHECK-NEXT: }
