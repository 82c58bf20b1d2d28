// Complex numbers are only stored and moved; arithmetic is done on their parts.
// A pair of floats is held as one i64, with the real part in its low half.
DEVICE i64 complex(float re, float im) { return (u64)__float_as_uint(im) << 32 | __float_as_uint(re); }
DEVICE float real(i64 z) { return __uint_as_float((u32)z); }
DEVICE float imag(i64 z) { return __uint_as_float((u32)(z >> 32)); }

struct alignas(16) c128 {
  double re, im;
  friend DEVICE c128 __shfl_xor_sync(u32 mask, c128 z, int lanes) {
    return {__shfl_xor_sync(mask, z.re, lanes), __shfl_xor_sync(mask, z.im, lanes)};
  }
};
DEVICE c128 complex(double re, double im) { return {re, im}; }
DEVICE double real(c128 z) { return z.re; }
DEVICE double imag(c128 z) { return z.im; }
