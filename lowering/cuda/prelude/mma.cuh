// needs: vector
// needs: matrices
// Copies the first `count` of N elements, and fills the rest with zeros.
template <int N, class T> DEVICE void copy_or_zero(T* shared, const T* global, int count) {
  const int bytes = count * (int)sizeof(T);
  if constexpr (N * sizeof(T) == 16)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(shared)), "l"(global), "r"(bytes) : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %3, %2;" ::"r"(shared_address(shared)), "l"(global), "r"(bytes), "n"(N * sizeof(T)) : "memory");
}
DEVICE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }
template <int PENDING> DEVICE void wait_for_copies() { asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory"); }

#define MMA(TYPE) \
  asm volatile("mma.sync.aligned.m16n8k16.row.col.f32." TYPE "." TYPE ".f32 " \
               "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};" \
               : "+f"(d[0]), "+f"(d[1]), "+f"(d[2]), "+f"(d[3]) \
               : "r"(a[0].words[0]), "r"(a[1].words[0]), "r"(a[2].words[0]), "r"(a[3].words[0]), \
                 "r"(b[0].words[0]), "r"(b[1].words[0]))
DEVICE void mma_sync(float* d, const Vector<bf16, 2>* a, const Vector<bf16, 2>* b) { MMA("bf16"); }
DEVICE void mma_sync(float* d, const Vector<f16, 2>* a, const Vector<f16, 2>* b) { MMA("f16"); }
