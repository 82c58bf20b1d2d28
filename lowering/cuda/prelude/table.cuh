// A batched kernel takes each parameter as a column, with a value for each entry of the batch.
template <class T, int N> struct Column { T values[N]; };

// The last entry that starts at or before `block`. Unused entries start past the last block.
template <int N> DEVICE Index find_entry(const Column<Index, N>& first_blocks, Index block) {
  Index entry = 0;
#pragma unroll
  for (int count = N; count > 1; count -= count / 2)
    if (first_blocks.values[entry + count / 2] <= block) entry += count / 2;
  return entry;
}
