// needs: mbarrier
// Each register is a Vector of two 16-bit elements.
template <bool TRANSPOSED, class Pair> DEVICE void load_matrices(Pair* r, const void* row) {
  if constexpr (TRANSPOSED)
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0].words[0]), "=r"(r[1].words[0]), "=r"(r[2].words[0]), "=r"(r[3].words[0])
                 : "r"(shared_address(row)) : "memory");
  else
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(r[0].words[0]), "=r"(r[1].words[0]), "=r"(r[2].words[0]), "=r"(r[3].words[0])
                 : "r"(shared_address(row)) : "memory");
}
template <bool TRANSPOSED, class Pair> DEVICE void store_matrices(const Pair* r, void* row) {
  if constexpr (TRANSPOSED)
    asm volatile("stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%4], {%0, %1, %2, %3};"
                 ::"r"(r[0].words[0]), "r"(r[1].words[0]), "r"(r[2].words[0]), "r"(r[3].words[0]), "r"(shared_address(row))
                 : "memory");
  else
    asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%4], {%0, %1, %2, %3};"
                 ::"r"(r[0].words[0]), "r"(r[1].words[0]), "r"(r[2].words[0]), "r"(r[3].words[0]), "r"(shared_address(row))
                 : "memory");
}
