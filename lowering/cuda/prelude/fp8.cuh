// needs: narrow
// 8-bit floats round to nearest even. On overflow e4m3 saturates, and e5m2 becomes infinite.
struct f8e4m3 { u8 bits; };
struct f8e5m2 { u8 bits; };

DEVICE float widen(f8e5m2 x) { return widen(f16{(u16)(x.bits << 8)}); }
DEVICE u32 as_halves(f8e5m2, u16 pair) { return __byte_perm(pair, 0, 0x1404); }

#if __CUDA_ARCH__ >= 890
DEVICE u32 as_halves(f8e4m3, u16 pair) {
  u32 halves;
  asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves) : "h"(pair));
  return halves;
}
DEVICE float widen(f8e4m3 x) { return widen(f16{(u16)as_halves(x, x.bits)}); }
DEVICE u32 narrow_pair(f8e4m3, float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e4m3x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  return pair;
}
DEVICE u32 narrow_pair(f8e5m2, float low, float high) {
  u16 pair;
  asm("cvt.rn.satfinite.e5m2x2.f32 %0, %1, %2;" : "=h"(pair) : "f"(high), "f"(low));
  // The instruction saturates. Infinity is the code after the largest number.
  return pair + (fabsf(low) >= 61440.0f) + ((fabsf(high) >= 61440.0f) << 8);
}
#else
DEVICE float widen(f8e4m3 x) {
  const int rest = x.bits & 0x7f;  // as a half, whose exponent has a bias larger by 8
  return widen(f16{(u16)(rest == 0x7f ? 0x7fff : (x.bits & 0x80) << 8 | rest << 7)}) * 256.0f;
}
DEVICE u32 as_halves(f8e4m3, u16 pair) {
  return narrow_pair(f16(), widen(f8e4m3{(u8)pair}), widen(f8e4m3{(u8)(pair >> 8)}));
}
template <int MANTISSA, int BIAS, u32 OVERFLOW> DEVICE u32 fp8_code(float x) {
  constexpr int DROPPED = 23 - MANTISSA;
  const u32 bits = __float_as_uint(fabsf(x));
  const u32 rounded = (bits + (1 << DROPPED - 1) - 1 + (bits >> DROPPED & 1)) >> DROPPED;
  const u32 code = x != x                      ? 0x7f
                   : bits < (128 - BIAS) << 23 ? __float2uint_rn(fabsf(x) * (1 << BIAS - 1 + MANTISSA))
                                               : min(rounded - (127 - BIAS << MANTISSA), OVERFLOW);
  return code | __float_as_uint(x) >> 31 << 7;
}
DEVICE u32 narrow_pair(f8e4m3, float low, float high) {
  return fp8_code<3, 7, 0x7e>(low) | fp8_code<3, 7, 0x7e>(high) << 8;
}
DEVICE u32 narrow_pair(f8e5m2, float low, float high) {
  return fp8_code<2, 15, 0x7c>(low) | fp8_code<2, 15, 0x7c>(high) << 8;
}
#endif
