template <int N, class P> DEVICE void async_copy(P* shared, const void* global) {
  const u32 target = (u32)__cvta_generic_to_shared(shared);
  if constexpr (N * sizeof(P) == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(target), "l"(global) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2;" ::"r"(target), "l"(global), "n"(N * sizeof(P)) : "memory");
}
DEVICE void async_wait() { asm volatile("cp.async.wait_all;" ::: "memory"); }
DEVICE void prefetch(const void* global) { asm volatile("prefetch.global.L2 [%0];" ::"l"(global)); }
