// Between the chains, whose vectors lie one chain after another, and the rows, which want one entry
// of neighbouring chains side by side. A block takes 8 chains.

constexpr int THREADS = 256, CHAINS = 8;

struct SpreadArgs {
  const real* arenas;  // (chains, arena_size)
  real* inputs;        // (count, capacity)
  const u8* active;    // (capacity)
  i64 arena_size;
  i64 inputs_at;
  i64 count;
  i64 capacity;
};

struct Sum {
  int input;  // or -2 for the value, and -1 for the violations
  int first_slot;
  int end_slot;
};

struct CollectArgs {
  const real* slots;  // (slots, capacity)
  const Sum* sums;    // (count)
  real* arenas;
  double* totals;     // (chains, 2): the value and the violations
  const u8* active;
  i64 arena_size;
  i64 adjoints_at;
  i64 count;
  i64 long_count;     // the first sums have so many slots that each takes a block
  i64 capacity;
};

// A block has BLOCK_ENTRIES entries.
template <class Task> MW_INLINE void each_entry(i64 block, i64 count, i64 capacity, const u8* active, Task task) {
  const i64 tiles = capacity / CHAINS, first = block / tiles * BLOCK_ENTRIES;
  MW_UNROLL
  for (int turn = 0; turn < BLOCK_ENTRIES * CHAINS; turn += MW_GPU ? THREADS : 1) {
    const i64 entry = first + (turn + mw::thread_index()) / CHAINS, chain = block % tiles * CHAINS + (turn + mw::thread_index()) % CHAINS;
    if (entry < count && active[chain]) task(entry, chain);
  }
}

MW_KERNEL(spread, SpreadArgs, THREADS) {
  each_entry(mw::block_index(), a.count, a.capacity, a.active, [&](i64 entry, i64 chain) {
    a.inputs[entry * a.capacity + chain] = a.arenas[chain * a.arena_size + a.inputs_at + entry];
  });
}

MW_INLINE void store_sum(const CollectArgs& a, int input, i64 chain, double sum) {
  if (input < 0) a.totals[2 * chain + input + 2] = sum;
  else a.arenas[chain * a.arena_size + a.adjoints_at + input] = real(sum);
}

MW_KERNEL(collect, CollectArgs, THREADS) {
  const i64 tiles = a.capacity / CHAINS, long_blocks = a.long_count * tiles;
  if (mw::block_index() >= long_blocks) {
    each_entry(mw::block_index() - long_blocks, a.count - a.long_count, a.capacity, a.active, [&](i64 entry, i64 chain) {
      const Sum& sum = a.sums[a.long_count + entry];
      double total = 0;
      for (int slot = sum.first_slot, end = sum.end_slot; slot < end; ++slot) total += a.slots[slot * a.capacity + chain];
      store_sum(a, sum.input, chain, total);
    });
    return;
  }
#if MW_GPU
  constexpr int PARTS = THREADS / CHAINS, IN_FLIGHT = 16;
  const Sum& sum = a.sums[mw::block_index() / tiles];
  const i64 chain = mw::block_index() % tiles * CHAINS + mw::thread_index() % CHAINS;
  const bool active = a.active[chain];
  double total = 0;
  for (int first = sum.first_slot + mw::thread_index() / CHAINS, end = sum.end_slot; active && first < end; first += IN_FLIGHT * PARTS) {
    real terms[IN_FLIGHT];
    MW_UNROLL
    for (int i = 0; i < IN_FLIGHT; ++i) terms[i] = first + i * PARTS < end ? a.slots[(first + i * PARTS) * a.capacity + chain] : real(0);
    MW_UNROLL
    for (int i = 0; i < IN_FLIGHT; ++i) total += terms[i];
  }
  __shared__ double parts[THREADS];
  parts[mw::thread_index()] = total;
  __syncthreads();
  if (mw::thread_index() >= CHAINS || !active) return;
  for (int part = 1; part < PARTS; ++part) total += parts[part * CHAINS + mw::thread_index()];
  store_sum(a, sum.input, chain, total);
#endif
}
