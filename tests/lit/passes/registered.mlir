// RUN: env PYTHONPATH=%S/../../..:%S/../../../examples/smooth fuser-opt --load smooth %s -p registered-passes | filecheck %s
// RUN: env PYTHONPATH=%S/../../..:%S/../../../examples/smooth fuser-opt --load smooth %s -p expand-registered-ops | filecheck %s --check-prefix EXPANDED

// CHECK: fusion.hint [n = 8]
fusion.hint [n = 8]
fusion.func @main(%x: bf16[n]) -> (bf16[n]) {
  // CHECK:      %smooth = smooth.squareplus %x
  // CHECK-NEXT: %needed = fusion.relu %x
  // CHECK-NEXT: fusion.sub %smooth, %needed

  // The formula works in f32, and its result is rounded once.
  // EXPANDED:      fusion.cast %x : f32[n]
  // EXPANDED:      %[[WIDE:.*]] = fusion.where
  // EXPANDED-NEXT: %[[NARROW:.*]] = fusion.cast %[[WIDE]] : bf16[n]
  // EXPANDED-NEXT: %idle = fusion.relu %[[NARROW]]
  %smooth = smooth.squareplus %x : bf16[n]
  %idle = fusion.relu %smooth : bf16[n]
  %needed = fusion.relu %x : bf16[n]
  %gap = fusion.sub %idle, %needed : bf16[n]
  fusion.return %gap
}
