// needs: mbarrier
// The host fills a tensor map, and passes it by value.
struct alignas(128) TensorMap { char opaque[128]; };

#define TMA_COORDINATES "r"(c[0]), "r"(c[1]), "r"(c[2]), "r"(c[3]), "r"(c[4])
#define TMA_LOAD(RANK, LIST, MULTICAST, MASK)                                                                       \
  asm volatile("cp.async.bulk.tensor." #RANK "d.shared::cluster.global.mbarrier::complete_tx::bytes" MULTICAST     \
               " [%5], [%6, {" LIST "}], [%7]" MASK ";" ::TMA_COORDINATES, "r"(shared_address(target)), "l"(&map),  \
               "r"(shared_address(mbarrier)), "h"(blocks) : "memory")
#define TMA_STORE(RANK, LIST, ...)                                                                                  \
  asm volatile("cp.async.bulk.tensor." #RANK "d.global.shared::cta.bulk_group [%6, {" LIST "}], [%5];"             \
               ::TMA_COORDINATES, "r"(shared_address(source)), "l"(&map) : "memory")
#define TMA_BY_RANK(INSTRUCTION, ...)                                             \
  if constexpr (sizeof...(C) == 2) INSTRUCTION(2, "%0, %1", __VA_ARGS__);         \
  if constexpr (sizeof...(C) == 3) INSTRUCTION(3, "%0, %1, %2", __VA_ARGS__);     \
  if constexpr (sizeof...(C) == 4) INSTRUCTION(4, "%0, %1, %2, %3", __VA_ARGS__); \
  if constexpr (sizeof...(C) == 5) INSTRUCTION(5, "%0, %1, %2, %3, %4", __VA_ARGS__)

DEVICE void prefetch_map(const TensorMap& map) { asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory"); }
// BLOCKS is the size of the cluster for a multicast, and else 1.
template <int BLOCKS, class... C> DEVICE void tma_load(const TensorMap& map, void* target, i64* mbarrier, C... at) {
  const int c[5] = {(int)at...};
  const u16 blocks = (1 << BLOCKS) - 1;
  if constexpr (BLOCKS > 1) {
    TMA_BY_RANK(TMA_LOAD, ".multicast::cluster", ", %8");
  } else {
    TMA_BY_RANK(TMA_LOAD, "", "");
  }
}
template <class... C> DEVICE void tma_store(const TensorMap& map, const void* source, C... at) {
  const int c[5] = {(int)at...};
  TMA_BY_RANK(TMA_STORE, "");
  asm volatile("cp.async.bulk.commit_group;" ::: "memory");
}
template <int PENDING> DEVICE void tma_store_wait() {
  asm volatile("cp.async.bulk.wait_group.read %0;" ::"n"(PENDING) : "memory");
}
DEVICE void proxy_fence() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }
