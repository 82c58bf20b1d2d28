// Each of two ranks holds half of every row.
fusion.mesh [2]

fusion.func @main(%x: f32[4, 1024] sharded [split 1]) -> (f32[4]) {
  %y = fusion.sum %x dims [1] : f32[4]
  fusion.return %y
}
