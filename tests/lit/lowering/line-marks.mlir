// RUN: fuser-opt %s -p fusion-to-gpu -t 'cuda{prelude=false}' | filecheck %s
// RUN: fuser-opt %s -p fusion-to-gpu -t 'cuda{prelude=false lines=true}' | filecheck %s --check-prefix OWN

fusion.hint [n = 1000]

fusion.func @main(%x: f32[n], %i: i64[n]) -> (f32[n]) {
  %picked = fusion.gather %x, %i dim 0 : f32[n] loc("model.py":3:0)
  %e = fusion.exp %picked : f32[n] loc("layers \"new\".py":7:0)
  %y = fusion.sin %e : f32[n]
  fusion.return %y
}

// CHECK:      #line 3 "model.py"
// CHECK-NEXT: extern "C" __global__
// CHECK:      #line 7 "layers _new_.py"
// CHECK-NEXT: expf(
// CHECK:      check_index({{.*}}, "model.py", 3);
// CHECK-NOT:  line-marks.mlir

// OWN:      #line 9 "{{.*}}line-marks.mlir"
// OWN-NEXT: sinf(
