// RUN: fuser-opt %s --split-input-file -p propagate-shardings | filecheck %s

// CHECK-LABEL: @mlp
// CHECK-NEXT:    %h = fusion.library linear %x, %up : f32[4, 32] sharded [split 1]
// CHECK-NEXT:    %a = fusion.relu %h : f32[4, 32] sharded [split 1]
// CHECK-NEXT:    %y = fusion.library linear %a, %down : f32[4, 8] sharded [partial sum]
// CHECK-NEXT:    [[WHOLE:%.*]] = fusion.reshard %y : f32[4, 8]
// CHECK-NEXT:    %z = fusion.add [[WHOLE]], %x : f32[4, 8]
// CHECK-NEXT:    fusion.return %z
fusion.mesh [2]
fusion.func @mlp(%x: f32[4, 8], %up: f32[32, 8] sharded [split 0], %down: f32[8, 32] sharded [split 1]) -> (f32[4, 8]) {
  %h = fusion.library linear %x, %up : f32[4, 32]
  %a = fusion.relu %h : f32[4, 32]
  %y = fusion.library linear %a, %down : f32[4, 8]
  %z = fusion.add %y, %x : f32[4, 8]
  fusion.return %z
}

// -----
// Two partial results and a bias are added before one collective.
// CHECK-LABEL: @two_branches
// CHECK-NOT:     fusion.reshard %{{[pq]}}
// CHECK:         %y = fusion.add %pb, %q : f32[4, 8] sharded [partial sum]
// CHECK-NEXT:    fusion.reshard %y : f32[4, 8]
fusion.mesh [2]
fusion.func @two_branches(%x: f32[4, 6] sharded [split 1], %v: f32[6, 8], %w: f32[6, 8], %b: f32[4, 8]) -> (f32[4, 8]) {
  %p = fusion.library matmul %x, %v : f32[4, 8]
  %pb = fusion.add %p, %b : f32[4, 8]
  %q = fusion.library matmul %x, %w : f32[4, 8]
  %y = fusion.add %pb, %q : f32[4, 8]
  fusion.return %y
}

// -----
// A partial sum passes a constant factor, but neither a tensor nor a rounding.
// CHECK-LABEL: @what_commutes
// CHECK:         %scaled = fusion.mul %p, %half : f32[64] sharded [partial sum]
// CHECK-NEXT:    %total = fusion.sum %scaled dims [0] : f32 sharded [partial sum]
// CHECK:         fusion.reshard %q : f32[64]
// CHECK:         fusion.reshard %r : f32[64]
fusion.mesh [2]
fusion.func @what_commutes(%p: f32[64] sharded [partial], %q: f32[64] sharded [partial], %r: f32[64] sharded [partial], %t: f32[64]) -> (f32, f32, bf16[64]) {
  %half = fusion.constant 0.5 : f32
  %scaled = fusion.mul %p, %half : f32[64]
  %total = fusion.sum %scaled dims [0] : f32
  %product = fusion.mul %q, %t : f32[64]
  %dot = fusion.sum %product dims [0] : f32
  %rounded = fusion.cast %r : bf16[64]
  fusion.return %total, %dot, %rounded
}

// -----
// Only a shard of the result is wanted, so the partial sum is scattered and `exp` runs on shards.
// CHECK-LABEL: @scattered
// CHECK-NEXT:    [[SHARD:%.*]] = fusion.reshard %p : f32[8] sharded [split 0]
// CHECK-NEXT:    %y = fusion.exp [[SHARD]] : f32[8] sharded [split 0]
fusion.mesh [2]
fusion.func @scattered(%p: f32[8] sharded [partial]) -> (f32[8] sharded [split 0]) {
  %y = fusion.exp %p : f32[8]
  fusion.return %y
}

// -----
// What comes later decides which operand moves.
// CHECK-LABEL: @looks_ahead
// CHECK-NEXT:    fusion.reshard %a : f32[8, 8] sharded [split 1]
// CHECK-NOT:     fusion.reshard
fusion.mesh [2]
fusion.func @looks_ahead(%a: f32[8, 8] sharded [split 0], %b: f32[8, 8] sharded [split 1]) -> (f32[8, 8]) {
  %c = fusion.mul %a, %b : f32[8, 8]
  %y = fusion.library cumsum %c options "{\"dim\": 0}" : f32[8, 8]
  fusion.return %y
}

// -----
// One gather would be fewer collectives, but a tensor is never gathered to be reduced.
// CHECK-LABEL: @softmax
// CHECK-NOT:     fusion.reshard %x
// CHECK:         %top = fusion.max %x dims [1] : f32[2] sharded [partial max]
// CHECK:         %total = fusion.sum %e dims [1] : f32[2] sharded [partial sum]
// CHECK:         %y = fusion.div {{.*}} : f32[2, 4] sharded [split 1]
fusion.mesh [2]
fusion.func @softmax(%x: f32[2, 4] sharded [split 1]) -> (f32[2, 4]) {
  %top = fusion.max %x dims [1] : f32[2]
  %tops = fusion.broadcast %top dims [0] : f32[2, expanded 4]
  %d = fusion.sub %x, %tops : f32[2, 4]
  %e = fusion.exp %d : f32[2, 4]
  %total = fusion.sum %e dims [1] : f32[2]
  %totals = fusion.broadcast %total dims [0] : f32[2, expanded 4]
  %y = fusion.div %e, %totals : f32[2, 4]
  fusion.return %y
}

// -----
// CHECK:       fusion.check s mod 2 == 0 otherwise "input 0: dimension 1 does not split evenly into 2 parts"
// CHECK-LABEL: @merged_and_back
// CHECK-NEXT:    %rows = fusion.reshape %x : f32[b*s, 8] sharded [split 0 blocks b]
// CHECK-NEXT:    %y = fusion.library linear %rows, %w : f32[b*s, 4] sharded [split 0 blocks b]
// CHECK-NEXT:    %z = fusion.reshape %y : f32[b, s, 4] sharded [split 1]
fusion.mesh [2]
fusion.hint [b = 3, s = 4]
fusion.func @merged_and_back(%x: f32[b, s, 8] sharded [split 1], %w: f32[4, 8]) -> (f32[b, s, 4]) {
  %rows = fusion.reshape %x : f32[b*s, 8]
  %y = fusion.library linear %rows, %w : f32[b*s, 4]
  %z = fusion.reshape %y : f32[b, s, 4]
  fusion.return %z
}

// -----
// Four heads go to two ranks, and three do not. A slice can take whole blocks.
// CHECK-LABEL: @heads
// CHECK-NEXT:    %four = fusion.reshape %x : f32[4, 3] sharded [split 0]
// CHECK-NEXT:    [[WHOLE:%.*]] = fusion.reshard %x : f32[12]
// CHECK-NEXT:    %three = fusion.reshape [[WHOLE]] : f32[3, 4]
// CHECK-NEXT:    %key = fusion.slice %qkv start [4] step [1] : f32[4] sharded [split 0]
fusion.mesh [2]
fusion.func @heads(%x: f32[12] sharded [split 0], %qkv: f32[12] sharded [split 0 blocks 3]) -> (f32[4, 3], f32[3, 4], f32[4]) {
  %four = fusion.reshape %x : f32[4, 3]
  %three = fusion.reshape %x : f32[3, 4]
  %key = fusion.slice %qkv start [4] step [1] : f32[4]
  fusion.return %four, %three, %key
}

// -----
// The partial sums of a narrow float travel as f32. An update keeps its target's sharding.
// CHECK-LABEL: @two_axes
// CHECK:         fusion.sum {{.*}} : f32[8] sharded [partial sum, split 0]
// CHECK-NEXT:    fusion.reshard {{.*}} : f32[8] sharded [replicated, split 0]
// CHECK-NEXT:    fusion.cast {{.*}} : bf16[8] sharded [replicated, split 0]
// CHECK-NEXT:    fusion.reshard {{.*}} : bf16[8]
// CHECK-NEXT:    fusion.update %total
fusion.mesh [2, 2]
fusion.func @two_axes(%x: bf16[4, 8] sharded [split 0, split 1], %total: bf16[8]) -> () {
  %s = fusion.sum %x dims [0] : bf16[8]
  %new = fusion.update %total, %s : bf16[8]
  fusion.return
}

// -----
// A window keeps the splits of its other dimensions, and needs all of its own.
// CHECK-LABEL: @windows
// CHECK-NEXT:    %a = fusion.window %x dim 0 {{.*}} : f32[3, 2, 8] sharded [split 2]
// CHECK-NEXT:    [[WHOLE:%.*]] = fusion.reshard %x
// CHECK-NEXT:    %b = fusion.window [[WHOLE]] dim 1
fusion.mesh [2]
fusion.func @windows(%x: f32[4, 8] sharded [split 1]) -> (f32[3, 2, 8], f32[4, 8]) {
  %a = fusion.window %x dim 0 start 0 steps [1, 1] divisor 1 : f32[3, 2, 8]
  %b = fusion.window %x dim 1 start -1 steps [1] divisor 1 : f32[4, 8]
  fusion.return %a, %b
}
