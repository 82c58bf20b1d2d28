// What is refused in a kernel with a product. Each case is one edit of the example.
// DEFINE: %{example} = %S/../../../examples/linear_relu.mlir
// DEFINE: %{refuse} = not fuser-opt -p lower-to-gpu 2>&1 | filecheck %s --check-prefix

// RUN: sed 's/warp: thread, quad: thread/quad: thread, warp: thread/' %{example} | %{refuse} ORDER
// ORDER: on tensor cores, the last thread loops have the extents 4, 8, 4

// RUN: sed 's/rows i columns j/rows j columns i/' %{example} | %{refuse} SIDES
// SIDES: within a tile, i must be

// RUN: sed 's/%%a in shared ring 0/%%a in shared ring 1/' %{example} | %{refuse} RING
// RING: the factors of a product must share a ring

// RUN: sed 's/%%c in registers/%%sum in registers/' %{example} | %{refuse} PLACE
// PLACE: expected a load, or an output in shared

// RUN: sed 's/%%bias at j/%%bias at r/' %{example} | %{refuse} OPEN
// OPEN: sched.store cannot vary along the axis of a product

// RUN: sed 's/persist 132/persist 132 teams 2/' %{example} | %{refuse} TEAMS
// TEAMS: a block has 1 to 3 warpgroups

// RUN: sed 's/k = 200/k = 201/' %{example} | %{refuse} PITCH
// PITCH: TMA cannot move %x: its rows do not start on 16-byte boundaries

// RUN: sed 's/depth 4/depth 9/' %{example} | not fuser-opt -p fusion-to-gpu 2>&1 | filecheck %s --check-prefix SHARED
// SHARED: bytes of shared memory

// RUN: sed 's/^fusion.hint/sched.card [arch = 100]\n&/' %{example} | %{refuse} CARD
// CARD: needs the tensor cores of compute capability 9.0

// RUN: sed '/sched.tensorize/d; /sched.persist/d; /sched.place/d' %{example} | %{refuse} PLAIN
// PLAIN: has a product, so it needs sched.tensorize

// RUN: sed 's/bf16\[\(.\), k\]/f8e4m3[\1, k]/g; s/r : bf16/r : f8e4m3/; s/= 200/= 208/g; s/i\*k + r/r*m + i/' %{example} | %{refuse} BYTES
// BYTES: TMA cannot move %x: only 16-bit elements can be transposed
