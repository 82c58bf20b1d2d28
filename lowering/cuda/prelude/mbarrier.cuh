// The blocks of a cluster write to each other's shared memory with st.async. An mbarrier of the target
// counts the bytes as they land, so no fence has to flush or invalidate a cache.
DEVICE u32 shared_address(const void* local) { return (u32)__cvta_generic_to_shared(local); }
DEVICE u32 address_in_block(const void* local, int rank) {
  u32 remote;
  asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(remote) : "r"(shared_address(local)), "r"(rank));
  return remote;
}

DEVICE void mbarrier_init(i64* mbarriers, int count) {
  if (threadIdx.x == 0) {
    for (int i = 0; i < count; ++i)
      asm volatile("mbarrier.init.shared::cta.b64 [%0], 1;" ::"r"(shared_address(mbarriers + i)) : "memory");
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
  }
  asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory");
}
DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

template <class T> DEVICE void store_async(T value, T* slot, int rank, i64* mbarrier) {
  u32 words[sizeof(T) / 4];
  memcpy(words, &value, sizeof(T));
#pragma unroll
  for (int i = 0; i < sizeof(T) / 4; ++i)
    asm volatile("st.async.weak.shared::cluster.mbarrier::complete_tx::bytes.b32 [%0], %1, [%2];"
                 ::"r"(address_in_block(slot, rank) + 4 * i), "r"(words[i]), "r"(address_in_block(mbarrier, rank))
                 : "memory");
}
DEVICE void mbarrier_wait(i64* mbarrier, int bytes, int phase) {
  const u32 address = shared_address(mbarrier);
  if (threadIdx.x == 0)
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(address), "r"(bytes) : "memory");
  // Other blocks wrote the bytes, so the wait must acquire at cluster scope. From CUDA 12.8 on, that
  // can be limited to shared memory, which leaves the L1 cache alone.
  u32 has_landed;
#if __CUDACC_VER_MAJOR__ * 100 + __CUDACC_VER_MINOR__ >= 1208
  do {
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.relaxed.cluster.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                 : "=r"(has_landed) : "r"(address), "r"(phase) : "memory");
  } while (!has_landed);
  asm volatile("fence.acquire.sync_restrict::shared::cluster.cluster;" ::: "memory");
#else
  do {
    asm volatile("{ .reg .pred p; mbarrier.try_wait.parity.acquire.cluster.shared::cta.b64 p, [%1], %2; selp.b32 %0, 1, 0, p; }"
                 : "=r"(has_landed) : "r"(address), "r"(phase) : "memory");
  } while (!has_landed);
#endif
}
