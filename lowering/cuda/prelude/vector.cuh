// needs: narrow
// N neighbouring elements. They are held as words, so that narrow ones share registers.
template <int BYTES> struct Unsigned { typedef u32 Type; };
template <> struct Unsigned<1> { typedef u8 Type; };
template <> struct Unsigned<2> { typedef u16 Type; };
template <> struct Unsigned<8> { typedef u64 Type; };

template <class To, class From> DEVICE To bit_cast(From x) {
  To y;
  memcpy(&y, &x, sizeof(To));
  return y;
}

template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  typedef typename Unsigned<sizeof(T)>::Type Bits;
  typedef typename Unsigned<sizeof(T) * N == 2 ? 2 : sizeof(T) == 8 ? 8 : 4>::Type Word;
  static constexpr int PER_WORD = sizeof(Word) / sizeof(T), WORDS = N / PER_WORD;
  Word words[WORDS];

  DEVICE T operator[](int i) const {
    return bit_cast<T>((Bits)(words[i / PER_WORD] >> i % PER_WORD * 8 * sizeof(T)));
  }
  static DEVICE Vector of(const T* elements, int step = 1) {
    Vector vector = {};
#pragma unroll
    for (int i = 0; i < N; ++i)
      vector.words[i / PER_WORD] |= (Word)bit_cast<Bits>(elements[i * step]) << i % PER_WORD * 8 * sizeof(T);
    return vector;
  }
  static DEVICE Vector splat(T x) { return of(&x, 0); }
  static DEVICE Vector narrow(Vector<float, N> wide) {
    Vector vector = {};
#pragma unroll
    for (int i = 0; i < N; i += 2)
      vector.words[i / PER_WORD] |= narrow_pair(T(), wide[i], wide[i + 1]) << i % PER_WORD * 8 * sizeof(T);
    return vector;
  }
};

// Built-in vector types make sure that a vector moves in one instruction.
template <int BYTES> struct Raw { typedef typename Unsigned<BYTES>::Type Type; };
template <> struct Raw<8> { typedef uint2 Type; };
template <> struct Raw<16> { typedef uint4 Type; };

template <int N, class T> DEVICE Vector<T, N> load_vector(const T* at) {
  typename Raw<sizeof(T) * N>::Type raw = *(const typename Raw<sizeof(T) * N>::Type*)at;
  return bit_cast<Vector<T, N>>(raw);
}
template <int N, class T> DEVICE void store_vector(T* at, Vector<T, N> vector) {
  typedef typename Raw<sizeof(T) * N>::Type Type;
  *(Type*)at = bit_cast<Type>(vector);
}

template <class P, int COUNT> DEVICE void keep_packed(P (&vectors)[COUNT]) {
#pragma unroll
  for (int i = 0; i < COUNT * P::WORDS; ++i) asm volatile("" : "+r"(vectors[i / P::WORDS].words[i % P::WORDS]));
}
