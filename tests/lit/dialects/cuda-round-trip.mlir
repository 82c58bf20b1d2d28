// The module below is written as it prints, and survives both the custom and the generic syntax.
// RUN: grep -v '^//' %s > %t
// RUN: fuser-opt %s | grep . | diff %t -
// RUN: fuser-opt %s --print-op-generic | fuser-opt | grep . | diff %t -
builtin.module {
  fusion.func @main(%x: f32[n]) -> () {
    cuda.launch @every_op %x blocks (n + 31)/32 sizes [n, n]
    fusion.return
  }
  "gpu.module"() <{sym_name = "kernels"}> ({
    "gpu.func"() <{function_type = (memref<?xf32>, index, !cuda.divisor) -> (), kernel}> ({
    ^bb0(%x: memref<?xf32>, %n: index, %by: !cuda.divisor):
      %i = cuda.divide %n, %by
      %v = memref.load %x[%i] : memref<?xf32>
      %nan = cuda.call "isnan"(%v) : (f32) -> i1
      cuda.check_index %nan
      %other = cuda.shuffle %v xor %i : f32
      %shifted = cuda.shifted_load %x[%i] within %i to %n : memref<?xf32>, vector<4xf32>
      %packs = cuda.shared 0 : memref<2xvector<4xf32>, 3 : i64>
      cuda.async_copy %x[%i] to %packs[%i] : memref<?xf32>, memref<2xvector<4xf32>, 3 : i64>
      cuda.async_wait
      %held = memref.alloca() : memref<2xvector<8xbf16>>
      cuda.keep_packed %held : memref<2xvector<8xbf16>>
      %partial = cuda.shared 32 : memref<4xf32, 3 : i64>
      %boxes = cuda.shared 48 : memref<1xi64, 3 : i64>
      cuda.open_mailboxes %boxes : memref<1xi64, 3 : i64>
      cuda.await_cluster
      cuda.send %v to %partial[%i] of %n via %boxes[%i] : f32, memref<4xf32, 3 : i64>, memref<1xi64, 3 : i64>
      cuda.receive %boxes[%i] bytes %n phase %i : memref<1xi64, 3 : i64>
      cuda.release_next
      cuda.await_previous
      "gpu.return"() : () -> ()
    }) {sym_name = "every_op", cuda.threads = 32 : i64} : () -> ()
  }) : () -> ()
}
