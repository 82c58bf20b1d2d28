// RUN: fuser-opt %s -t cuda | filecheck %s

// The prelude has only the parts that the kernel uses, and no headers.
// CHECK-NOT:  #include
// CHECK-NOT:  shifted_load
// CHECK:      typedef i64 Index;
// CHECK-NOT:  shifted_load
// CHECK:      extern "C" __global__ void __launch_bounds__(64, 2) demo(
// CHECK-NEXT:     const float* __restrict__ x_0,
// CHECK-NEXT:     float* __restrict__ y_0,
// CHECK-NEXT:     Index int_0) {
"gpu.module"() <{sym_name = "kernels"}> ({
  "gpu.func"() <{function_type = (memref<?xf32>, memref<?xf32>, index) -> (), kernel}> ({
  ^entry(%x: memref<?xf32>, %y: memref<?xf32>, %int: index):
    %c0 = arith.constant 0 : index
    %c2 = arith.constant 2 : index
    %minus = arith.constant -1.5 : f32
    // CHECK-NEXT: extern __shared__ __align__(16) char shared[];
    // CHECK-NEXT: float* const tile_0 = (float*)(shared + 16);
    %tile = cuda.shared 16 : memref<64xf32, 3>
    // CHECK-NEXT: const Index t_0 = {{.*}}threadIdx.x
    %t = "gpu.thread_id"() <{dimension = #gpu<dim x>}> : () -> index
    // CHECK-NEXT: #pragma unroll 1
    // CHECK-NEXT: for (Index k_0 = 0; k_0 < int_0; k_0 += 2) {
    scf.for %k = %c0 to %int step %c2 {
      // A value without a name and with one use is written in place, in parentheses.
      // CHECK-NEXT: const float v_0 = x_0[(k_0 + t_0) * 2];
      %0 = arith.addi %k, %t : index
      %1 = arith.muli %0, %c2 : index
      %v = memref.load %x[%1] : memref<?xf32>
      // CHECK-NEXT: tile_0[t_0] = v_0 - (-1.5f);
      %2 = arith.subf %v, %minus : f32
      memref.store %2, %tile[%t] : memref<64xf32, 3>
    }
    // CHECK-NEXT: }
    // CHECK-NEXT: __syncthreads();
    "gpu.barrier"() : () -> ()
    // CHECK-NEXT: float picked_0;
    // CHECK-NEXT: if (t_0 < int_0) {
    // CHECK-NEXT:   const float w_0 = tile_0[0];
    // CHECK-NEXT:   picked_0 = w_0;
    // CHECK-NEXT: } else {
    // CHECK-NEXT:   picked_0 = -1.5f;
    // CHECK-NEXT: }
    %3 = arith.cmpi slt, %t, %int : index
    %picked = scf.if %3 -> (f32) {
      %w = memref.load %tile[%c0] : memref<64xf32, 3>
      scf.yield %w : f32
    } else {
      scf.yield %minus : f32
    }
    // CHECK-NEXT: y_0[t_0] = picked_0;
    memref.store %picked, %y[%t] : memref<?xf32>
    "gpu.return"() : () -> ()
  }) {sym_name = "demo", cuda.threads = 64, cuda.min_blocks = 2, cuda.shared_bytes = 272, cuda.index_bits = 64} : () -> ()
}) : () -> ()
