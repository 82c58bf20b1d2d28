// Only those reductions are atomic whose result does not depend on the order. In global memory,
// atomics on one element wait long for each other, so these functions leave out what they can.

// The sum over some lanes of a warp. Each piece is short enough for 32 of them to fit a word.
DEVICE u32 sum_of_lanes(u32 lanes, u32 value) { return __reduce_add_sync(lanes, value); }
DEVICE u64 sum_of_lanes(u32 lanes, u64 value) {
  u64 total = 0;
  for (int shift = 0; shift < 64; shift += 22)
    total += (u64)sum_of_lanes(lanes, (u32)(value >> shift) & 0x3fffff) << shift;
  return total;
}
// If several lanes name one element, the first adds for them all.
template <class T> DEVICE void add_for_peers(T* memory, Index at, T value) {
  const u32 peers = __isShared(memory) ? 0 : __match_any_sync(__activemask(), at);
  if (__popc(peers) >= 4) {
    value = sum_of_lanes(peers, value);
    u32 lane;
    asm("mov.u32 %0, %%laneid;" : "=r"(lane));
    if (lane != __ffs(peers) - 1) return;
  }
  if (value) atomicAdd(memory + at, value);
}
DEVICE void atomic_sum(i32* memory, Index at, i32 value) {
  add_for_peers((u32*)memory, at, (u32)value);
}
DEVICE void atomic_sum(i64* memory, Index at, i64 value) {
  add_for_peers((u64*)memory, at, (u64)value);
}

// An extreme only moves one way, so even a stale copy from the cache can show that a value loses.
template <bool is_max, class T> DEVICE void keep_extreme(T* place, T value) {
  if (!__isShared(place) && (is_max ? value <= *place : value >= *place)) return;
  is_max ? atomicMax(place, value) : atomicMin(place, value);
}
// The bits of floats are ordered as signed integers if positive, and in reverse as unsigned ones if
// negative. A NaN gets the bits that win. One that a tensor had before stays, whatever its bits.
template <bool is_max, class U, class T, class I> DEVICE void keep_float(T* place, T value, I bits) {
  if (!__isShared(place)) {
    const T old = *place;
    if (old != old || (is_max ? value < old : value > old)) return;
  }
  if (value != value) bits = ~(U)0 >> is_max;
  if (bits >= 0) keep_extreme<is_max>((I*)place, bits);
  else keep_extreme<!is_max>((U*)place, (U)bits);
}
template <bool is_max> DEVICE void keep_extreme(float* place, float value) {
  keep_float<is_max, u32>(place, value, __float_as_int(value));
}
template <bool is_max> DEVICE void keep_extreme(double* place, double value) {
  keep_float<is_max, u64>(place, value, __double_as_longlong(value));
}
template <class T> DEVICE void atomic_max(T* memory, Index at, T value) {
  keep_extreme<true>(memory + at, value);
}
template <class T> DEVICE void atomic_min(T* memory, Index at, T value) {
  keep_extreme<false>(memory + at, value);
}
