// needs: vector
// Two multiply-adds of 16-bit floats in one instruction, each rounded once.
#define PAIR_FMA(TYPE) \
  asm("fma.rn." TYPE "x2 %0, %1, %2, %3;" : "=r"(c.words[0]) : "r"(a.words[0]), "r"(b.words[0]), "r"(c.words[0]))
DEVICE Vector<bf16, 2> fma(Vector<bf16, 2> a, Vector<bf16, 2> b, Vector<bf16, 2> c) { PAIR_FMA("bf16"); return c; }
DEVICE Vector<f16, 2> fma(Vector<f16, 2> a, Vector<f16, 2> b, Vector<f16, 2> c) { PAIR_FMA("f16"); return c; }

// Two 8-bit floats become 16-bit ones, which hold them exactly.
template <class Pair, class T> DEVICE Pair widen_pair(Vector<T, 2> x) {
  const Vector<f16, 2> halves = {as_halves(T(), x.words[0])};
  const float wide[] = {widen(halves[0]), widen(halves[1])};
  return Pair::narrow(Vector<float, 2>::of(wide));
}

// These are instructions of their own, since the CUDA compiler would take the words apart again.
template <int N> DEVICE i32 byte_pair(Vector<i8, N> bytes, int first) {
  return __byte_perm(bytes.words[first / 4], 0, first % 4 ? 0x4342 : 0x4140);
}
template <class Pair> DEVICE Pair masked_pair(i32 bits, i32 mask, i32 flips) {
  Pair pair;
  asm("lop3.b32 %0, %1, %2, %3, 0x6a;" : "=r"(pair.words[0]) : "r"(bits), "r"(mask), "r"(flips));
  return pair;
}
