template <class T> DEVICE T integer_power(T base, T exponent) {
  if constexpr ((T)-1 < (T)1)
    if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
  u64 result = 1, square = base;
  for (; exponent; exponent >>= 1, square *= square)
    if (exponent & 1) result *= square;
  return (T)result;
}
template <class T> DEVICE T magnitude(T x) { return x > 0 ? x : (T)(0 - (u64)x); }
template <class T> DEVICE T gcd(T a, T b) {
  while (b != 0) {
    const T rest = a % b;
    a = b, b = rest;
  }
  return magnitude(a);
}
DEVICE i64 unsigned_gcd(u64 a, u64 b) { return gcd(a, b); }
DEVICE i64 unsigned_pow(u64 base, u64 exponent) { return integer_power(base, exponent); }
