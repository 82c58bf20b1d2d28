// needs: mbarrier
// From the top: the swizzle, the bytes from one group of 8 rows to the next, the panel, the start.
template <bool HALF_ROWS> DEVICE i64 matrix_descriptor(const void* start, u32 panel_bytes) {
  const i64 layout = HALF_ROWS ? 0x8000002000000000ll : 0x4000004000000000ll;
  return layout | (panel_bytes ? panel_bytes / 16 : 1) << 16 | (shared_address(start) & 0x3FFFF) / 16;
}
DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// The compiler takes a wgmma to be complete at once, so it must be told that the wait changes the registers.
template <int COUNT> DEVICE void mark_changed(float (&accumulators)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+f"(accumulators[i])::"memory");
}
template <class Pair, int COUNT> DEVICE void mark_changed(Pair (&factor)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT; ++i) asm volatile("" : "+r"(factor[i].words[0])::"memory");
}
template <class... Arrays> DEVICE void wgmma_fence(Arrays&... registers) {
  (mark_changed(registers), ...);
  asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}
// Before 12.9 the assembler makes each wgmma wait for the last, unless the accumulators get values ahead of the loop.
template <int COUNT> DEVICE void define_accumulators(float (&accumulators)[COUNT]) {
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ < 1209
#pragma unroll
  for (int i = 0; i < COUNT; ++i) accumulators[i] = 0;
  mark_changed(accumulators);
#endif
}
template <int PENDING, class... Arrays> DEVICE void wgmma_wait(Arrays&... accumulators) {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
  (mark_changed(accumulators), ...);
}

template <int COUNT, bool GROWS> DEVICE void set_max_registers() {
  if constexpr (GROWS)
    asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
  else
    asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
}
