fusion.hint [n = 1000]

fusion.func @gap(%x: f32[n]) -> (f32[n]) {
  %smooth = smooth.squareplus %x : f32[n]
  %idle = fusion.relu %smooth : f32[n]
  %needed = fusion.relu %x : f32[n]
  %gap = fusion.sub %idle, %needed : f32[n]
  fusion.return %gap
}
