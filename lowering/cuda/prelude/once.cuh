// needs: vector
// Loads 16 bytes that are not needed again. The L2 cache fetches the 256 around them at once.
template <int N, class T> DEVICE Vector<T, N> load_once(const T* at) {
  u64 policy;
  uint4 raw;
  asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
  asm volatile("ld.global.L1::no_allocate.L2::cache_hint.L2::256B.v4.u32 {%0, %1, %2, %3}, [%4], %5;"
               : "=r"(raw.x), "=r"(raw.y), "=r"(raw.z), "=r"(raw.w) : "l"(at), "l"(policy));
  return bit_cast<Vector<T, N>>(raw);
}
