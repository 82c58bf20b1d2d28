// What the verifiers of the GPU level reject.
// RUN: not fuser-opt %s --split-input-file 2>&1 | filecheck %s

// CHECK: error: cuda.shared: expected a memref in address space 3
%a = cuda.shared 0 : memref<4xf32>

// -----
// CHECK: error: cuda.shared: the offset must be a multiple of 16
%a = cuda.shared 4 : memref<4xf32, 3>

// -----
// CHECK: error: cuda.shifted_load: the element types differ
%i = arith.constant 0 : index
%local = memref.alloca() : memref<4xf32>
%v = cuda.shifted_load %local[%i] within %i to %i : memref<4xf32>, vector<8xf16>

// -----
// CHECK: error: cuda.async_copy: the target must be in address space 3
%i = arith.constant 0 : index
%local = memref.alloca() : memref<4xf32>
cuda.async_copy %local[%i] to %local[%i] : memref<4xf32>, memref<4xf32>

// -----
// CHECK: error: cuda.open_mailboxes: mbarriers are i64
%a = cuda.shared 0 : memref<4xf32, 3>
cuda.open_mailboxes %a : memref<4xf32, 3>

// -----
// CHECK: error: cuda.launch: @nowhere is no gpu.func
fusion.func @f(%x: f32[4, 8]) -> () {
  cuda.launch @nowhere %x blocks 1
  fusion.return
}

// -----
// CHECK: error: cuda.check_index: an operand is not defined at this point
cuda.check_index %later
%later = arith.constant false
