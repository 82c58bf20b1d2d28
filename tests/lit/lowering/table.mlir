// A launch with a batch becomes launches of a kernel that looks its parameters up in a table.
// RUN: fuser-opt %s --split-input-file -p schedule,finish-grid-reductions,lower-to-gpu | filecheck %s
// RUN: fuser-opt %s --split-input-file -p schedule,finish-grid-reductions,lower-to-gpu \
// RUN:   | fuser-opt --split-input-file -t cuda | filecheck %s --check-prefix=CUDA

// The guard that allows whole vectors becomes one on the entry whose length is not known.
// CHECK:       fusion.guard n mod 4 == 0
// CHECK-LABEL: fusion.func @in_place
// CHECK-NEXT:    cuda.launch @scale %a, %b blocks {{.*}} batch {{\[}}[] with [0.5 : f32], [] with [2.0 : f32]]
// CHECK:         %entry = cuda.find_entry %first_blocks, %{{.*}} : !cuda.column<index, 2 : i64>
// CHECK:         cuda.entry_value %x[%entry]
// CUDA-LABEL:  scale(
// CUDA-NEXT:     const __grid_constant__ Column<float, 2> factor_0,
// CUDA-NEXT:     const __grid_constant__ Column<float*, 2> x_0,
// CUDA:          float* const x_1 = x_0.values[entry_0];
// CUDA:          load_vector<4>(x_1
fusion.hint [n = 4000]
fusion.func @in_place(%a: f32[n], %b: f32[4, 6] strides [1, 4]) -> () {
  sched.launch @scale %a, %b batch [[length = n] with [0.5 : f32], [length = 24] with [2.0 : f32]]
  fusion.return
}
sched.kernel @scale(%factor: f32 scalar, %x: f32[length]) over [i = length] {
  %old = sched.load %x at i : f32
  %new = fusion.mul %old, %factor : f32
  sched.store %new, %x at i
}

// -----
// The longest entry decides that the sum spreads over the grid, and the shortest gets one block.
// CHECK-LABEL: fusion.func @norms
// CHECK-NEXT:    %[[LONG:.*]] = fusion.alloc : f32[488]
// CHECK-NEXT:    %[[SHORT:.*]] = fusion.alloc : f32[1]
// CHECK-NEXT:    cuda.launch @sum %a, %s, %[[LONG]], %b, %t, %[[SHORT]] blocks 489
// CHECK-NEXT:    cuda.launch @sum_finish %[[LONG]], %s, %[[SHORT]], %t blocks 2 {{.*}} with [2.0 : f32]]
fusion.func @norms(%a: f32[4000000], %b: f32[3], %s: f32, %t: f32) -> () {
  sched.launch @sum %a, %s, %b, %t batch [[length = 4000000] with [0.5 : f32], [length = 3] with [2.0 : f32]]
  fusion.return
}
sched.kernel @sum(%factor: f32 scalar, %x: f32[length], %out: f32) over [r = length] {
  %v = sched.load %x at r : f32
  %sum = sched.reduce sum %v over [r] : f32
  %scaled = fusion.mul %sum, %factor : f32
  sched.store %scaled, %out at 0
}
