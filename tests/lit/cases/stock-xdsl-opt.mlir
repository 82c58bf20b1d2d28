// xDSL's own driver finds our dialects, passes and target through the package's entry point.
// RUN: xdsl-opt %s | xdsl-opt --print-op-generic | xdsl-opt -p fusion-cse,dce | filecheck %s
// RUN: xdsl-opt %s -p 'fusion-to-gpu{index-bits=64}' | xdsl-opt -t cuda | filecheck %s --check-prefix CUDA

fusion.hint [m = 64, n = 1024]

fusion.func @main(%x: f32[m, n]) -> (f32[m]) {
  %a = fusion.exp %x : f32[m, n]
  %b = fusion.exp %x : f32[m, n]
  %c = fusion.add %a, %b : f32[m, n]
  %y = fusion.sum %c dims [1] : f32[m]
  fusion.return %y
}

// CHECK:      %a = fusion.exp %x
// CHECK-NEXT: %c = fusion.add %a, %a

// CUDA: typedef i64 Index;
// CUDA: extern "C" __global__ void {{.*}}segment0(
// CUDA: expf(
