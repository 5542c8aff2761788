// Runs other CPU kernels in a loop, on one group of their blocks at a time. See cpu_loop.py.

struct Stage { i64 kernel; i64 arguments; i64 shared; };  // the first two are addresses

struct LoopArgs {
  const Stage* stages;
  const i64* first_blocks;  // (group, stage), and one more row for the ends
  const i64* groups;        // one for each block of this launch
  i64 stage_count;
  i64 repeats;
};

MW_KERNEL(loop, LoopArgs, 1) {
  using Kernel = void(const void*, mw::Launch*);
  const i64 *first = a.first_blocks + a.groups[mw::block_index()] * a.stage_count, *end = first + a.stage_count;
  for (i64 repeat = 0; repeat < a.repeats; ++repeat) {
    for (i64 i = 0; i < a.stage_count; ++i) {
      const Stage& stage = a.stages[i];
      mw::Launch launch{first[i], end[i], 1, stage.shared};
      reinterpret_cast<Kernel*>(stage.kernel)(reinterpret_cast<const void*>(stage.arguments), &launch);
    }
  }
}
