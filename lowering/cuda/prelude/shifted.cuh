// needs: vector
// Loads 16 bytes from a misaligned address: two aligned loads, shifted into place.
template <int N, class T> DEVICE Vector<T, N> shifted_load(const T* base, Index at, Index first, Index end) {
  const Index aligned = at & -N;
  if (aligned < first || aligned + 2 * N > end) return Vector<T, N>::of(base + at);
  const uint4 a = *(const uint4*)(base + aligned), b = *(const uint4*)(base + aligned + N);
  const int bytes = (int)(at - aligned) * sizeof(T);
  u32 w[8] = {a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
#pragma unroll
  for (int i = 0; i < 6; ++i) w[i] = bytes & 8 ? w[i + 2] : w[i];
#pragma unroll
  for (int i = 0; i < 5; ++i) w[i] = bytes & 4 ? w[i + 1] : w[i];
  if (sizeof(T) < 4) {
#pragma unroll
    for (int i = 0; i < 4; ++i) w[i] = __funnelshift_r(w[i], w[i + 1], 8 * bytes);
  }
  return bit_cast<Vector<T, N>>(make_uint4(w[0], w[1], w[2], w[3]));
}
