// Word `index` of a Philox 4x32-10 sequence. Four neighbouring words share their rounds.
DEVICE i64 philox(u64 seed, u64 offset, u64 index) {
  u32 key0 = seed, key1 = seed >> 32;
  u32 a = offset, b = offset >> 32, c = index >> 2, d = index >> 34;
#pragma unroll
  for (int round = 0; round < 10; ++round) {
    const u32 first = __umulhi(a, 0xD2511F53u) ^ d, second = __umulhi(c, 0xCD9E8D57u) ^ b;
    d = a * 0xD2511F53u, b = c * 0xCD9E8D57u;
    a = second ^ key0, c = first ^ key1;
    key0 += 0x9E3779B9u, key1 += 0xBB67AE85u;
  }
  return index & 2 ? (index & 1 ? d : c) : (index & 1 ? b : a);
}
