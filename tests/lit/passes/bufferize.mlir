// RUN: fuser-opt %s --split-input-file -p segment,bufferize,bufferize | fuser-opt --split-input-file | filecheck %s
// RUN: fuser-opt %s --split-input-file -p segment,bufferize,form-kernels | filecheck %s --check-prefix KERNEL

// CHECK-LABEL:  @several_at_once
// CHECK-NEXT:     fusion.call @segment0 %m, %g, %p puts [0, 1] into [0, 2]
// CHECK-NEXT:     fusion.return
// KERNEL-LABEL: @several_at_once
// KERNEL-NEXT:    sched.launch @segment0 %m, %g, %p
// KERNEL:       sched.kernel @segment0(%m: f32[64], %g: f32[64], %p: f32[64])
fusion.func @several_at_once(%p: f32[64], %m: f32[64], %g: f32[64]) -> () {
  %m1 = fusion.add %m, %g : f32[64]
  %p1 = fusion.sub %p, %m1 : f32[64]
  %0 = fusion.update %m, %m1 : f32[64]
  %1 = fusion.update %p, %p1 : f32[64]
  fusion.return
}

// -----
// CHECK-LABEL: @reads_other_elements
// CHECK-NOT:     puts
// CHECK:         fusion.update %x, %{{.*}} because "the kernel reads elements of it at other places than it writes"
fusion.func @reads_other_elements(%x: f32[8, 8]) -> () {
  %t = fusion.permute %x dims [1, 0] : f32[8, 8]
  %y = fusion.add %x, %t : f32[8, 8]
  %0 = fusion.update %x, %y : f32[8, 8]
  fusion.return
}

// -----
// CHECK-LABEL: @reader_moves_ahead
// CHECK-NEXT:    fusion.opaque "aten.sort.default" %x
// CHECK-NEXT:    fusion.call @segment0 %x puts [0] into [0]
// CHECK-NEXT:    fusion.opaque "aten.sort.default"
// CHECK-NEXT:    fusion.return
fusion.func @reader_moves_ahead(%x: f32[64]) -> (f32[64], f32[64]) {
  %y = fusion.neg %x : f32[64]
  %a = fusion.opaque "aten.sort.default" %x arguments "x0" : f32[64]
  %b = fusion.opaque "aten.sort.default" %y arguments "x0" : f32[64]
  %0 = fusion.update %x, %y : f32[64]
  fusion.return %a, %b
}

// -----
// Opaque calls keep their order, so the old value outlives the new one's first use.
// CHECK-LABEL: @reader_cannot_move
// CHECK:         fusion.update %x, %y because "a later step needs the old value"
fusion.func @reader_cannot_move(%x: f32[64]) -> (f32[64], f32[64]) {
  %y = fusion.neg %x : f32[64]
  %b = fusion.opaque "aten.sort.default" %y arguments "x0" : f32[64]
  %a = fusion.opaque "aten.sort.default" %x arguments "x0" : f32[64]
  %0 = fusion.update %x, %y : f32[64]
  fusion.return %a, %b
}

// -----
// CHECK:       fusion.bufferized
// CHECK-LABEL: @mutating_calls
// CHECK-NEXT:    fusion.opaque "my.fill.default" %pool arguments
// CHECK-NEXT:    %[[COPY:.*]] = fusion.call @copy0 %kept because "the destination is an input that must keep its value"
// CHECK-NEXT:    %b = fusion.opaque "my.fill.default" %[[COPY]] arguments
// CHECK-NEXT:    fusion.return %b
fusion.func @mutating_calls(%pool: f32[64], %kept: f32[64]) -> (f32[64]) {
  %a = fusion.opaque "my.fill.default" %pool arguments "x0" into [0] : f32[64]
  %b = fusion.opaque "my.fill.default" %kept arguments "x0" into [0] : f32[64]
  %0 = fusion.update %pool, %a : f32[64]
  fusion.return %b
}

// -----
// CHECK-LABEL: @self_overlap
// CHECK:         because "some of its elements may share an address"
fusion.func @self_overlap(%x: f32[2, 2] strides [1, 1]) -> () {
  %y = fusion.neg %x : f32[2, 2]
  %0 = fusion.update %x, %y : f32[2, 2] strides [1, 1]
  fusion.return
}

// -----
// CHECK-LABEL: @dead_operand
// CHECK:         fusion.call @segment0 %a puts [0] into [0]
fusion.func @dead_operand(%x: f32[64]) -> (f32[64]) {
  %a = fusion.opaque "aten.sort.default" %x arguments "x0" : f32[64] strides [1]
  %y = fusion.exp %a : f32[64]
  fusion.return %y
}

// -----
// One call could reuse its operand and the other not. They keep their one kernel.
// CHECK-LABEL: @shared_kernel
// CHECK-NOT:     puts
// CHECK:         fusion.return
fusion.func @shared_kernel(%x: f32[64]) -> (f32[64], f32[64]) {
  %a = fusion.opaque "aten.sort.default" %x arguments "x0" : f32[64] strides [1]
  %y = fusion.exp %a : f32[64]
  %b = fusion.opaque "aten.sort.default" %y arguments "x0" : f32[64] strides [1]
  %z = fusion.exp %b : f32[64]
  %c = fusion.opaque "aten.sort.default" %z arguments "x0" : f32[64] strides [1]
  fusion.return %c, %b
}

// -----
// Equal segments, of which only one updates its input, need two kernels.
// CHECK-LABEL: @calls_that_differ
// CHECK-DAG:     fusion.call @segment0{{(_0)?}} %x puts [0] into [0]
// CHECK-DAG:     fusion.call @segment0{{(_0)?}} %w :
// CHECK:       fusion.func @segment0_0
fusion.func @calls_that_differ(%x: f32[64], %w: f32[64]) -> (f32[64]) {
  %y = fusion.exp %x : f32[64]
  %z = fusion.exp %w : f32[64]
  %a = fusion.opaque "aten.sort.default" %z arguments "x0" : f32[64]
  %0 = fusion.update %x, %y : f32[64]
  fusion.return %a
}

// -----
// Beyond a fence, an earlier reader may be running on another stream.
// CHECK-LABEL: @reader_beyond_a_fence
// CHECK-NOT:     puts
// CHECK:         fusion.return
fusion.func @reader_beyond_a_fence(%x: f32[64], %stream: object) -> (f32[64], f32[64]) {
  %a = fusion.opaque "aten.sort.default" %x arguments "x0" : f32[64] strides [1]
  %y = fusion.sin %a : f32[64]
  fusion.opaque "stream.leave" %stream arguments "x0" fence
  %z = fusion.cos %a : f32[64]
  fusion.return %y, %z
}

// -----
// A kernel that also sums many columns writes over its dead operand too.
// CHECK-LABEL: @column_sums
// CHECK:         fusion.call @segment0 %dead puts [0] into [0]
fusion.func @column_sums(%x: f32[4096, 1024]) -> (f32[4096, 1024], f32[1024]) {
  %dead = fusion.opaque "aten.erf.default" %x arguments "x0" : f32[4096, 1024] strides [1024, 1]
  %y = fusion.exp %dead : f32[4096, 1024]
  %sums = fusion.sum %y dims [0] : f32[1024]
  fusion.return %y, %sums
}
