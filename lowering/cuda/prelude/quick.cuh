// The hardware's exp2 and reciprocal, right to a few ulp.
DEVICE float quick_exp(float x) {
  asm("ex2.approx.f32 %0, %1;" : "=f"(x) : "f"(x * 1.44269504f));
  return x;
}
DEVICE float quick_divide(float a, float b) {
  asm("div.full.f32 %0, %0, %1;" : "+f"(a) : "f"(b));
  return a;
}
// These flush subnormal numbers to zero.
DEVICE float flushing_exp2(float x) {
  asm("ex2.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float flushing_exp(float x) { return flushing_exp2(x * 1.44269504f); }
DEVICE float quick_reciprocal(float x) {
  asm("rcp.approx.ftz.f32 %0, %0;" : "+f"(x));
  return x;
}
DEVICE float quick_tanh(float x) {
  // Near zero the subtraction cancels, and two terms of the series are better.
  const float far = fmaf(-2.0f, quick_reciprocal(flushing_exp(2.0f * x) + 1.0f), 1.0f);
  return fabsf(x) < 0.0625f ? x * fmaf(x * x, -0.333333333f, 1.0f) : far;
}
