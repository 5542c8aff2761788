// Solves many systems of one `Flow`, a thread to each, outside any density.
#include "compiler/ops/ode.cuh"

struct SolveArgs {
  real* out;          // (columns, states, length, count)
  const real* times;  // (count, length)
  const real* free;   // (count, at least 1)
  const real* fixed;  // likewise
  i64 count;
  i64 length;
};

MW_KERNEL(solve, SolveArgs, BLOCK) {
  const i64 threads = mw::block_count() * mw::block_threads();
  for (i64 system = mw::block_index() * mw::block_threads() + mw::thread_index(); system < a.count; system += threads) {
    const real *free = a.free + system * mw::max(Flow::FREE, 1), *fixed = a.fixed + system * mw::max(Flow::FIXED, 1);
    const ode::Output out{a.out + system, int(a.length), int(a.count)};
    MW_UNROLL_BY(1)
    for (int task = 0; task < ode::TASKS_FOR_EACH_SYSTEM<Flow>; ++task)
      ode::solve<Flow, SLOPES && Flow::MOVING_TIMES>(free, fixed, a.times + system * a.length, task * Flow::COLUMNS, out, false);
  }
}
