// needs: mbarrier
// How the warps of a specialised kernel wait for each other.
DEVICE Index warp_id() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

template <int THREADS, bool ONLY_ARRIVES> DEVICE void named_barrier(int number) {
  if constexpr (ONLY_ARRIVES)
    asm volatile("bar.arrive %0, %1;" ::"r"(number), "n"(THREADS) : "memory");
  else
    asm volatile("bar.sync %0, %1;" ::"r"(number), "n"(THREADS) : "memory");
}
// It orders only what `init_mbarrier` has fenced. A release of all memory would take a microsecond.
DEVICE void cluster_sync() { asm volatile("barrier.cluster.arrive.relaxed; barrier.cluster.wait;" ::: "memory"); }

DEVICE void init_mbarrier(i64* mbarrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(shared_address(mbarrier)), "r"(arrivals) : "memory");
  asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
}
DEVICE void expect_bytes(i64* mbarrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(mbarrier)), "r"(bytes) : "memory");
}
DEVICE void arrive_at(i64* mbarrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(shared_address(mbarrier)) : "memory");
}
DEVICE void arrive_at(i64* mbarrier, int rank) {
  asm volatile("mbarrier.arrive.shared::cluster.b64 _, [%0];" ::"r"(address_in_block(mbarrier, rank)) : "memory");
}
DEVICE void wait_for_phase(i64* mbarrier, int parity) {
  u32 has_ended;
  do {
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                 : "=r"(has_ended) : "r"(shared_address(mbarrier)), "r"(parity) : "memory");
  } while (!has_ended);
}
