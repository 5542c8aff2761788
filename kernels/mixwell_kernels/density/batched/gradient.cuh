// A chain's own share of a gradient: before the rows, their inputs; after them, all the rest.
//
// A block, or a cluster of them, is one chain. Its arena holds the position, the gradient, the rows' inputs at INPUTS_AT,
// their adjoints at ADJOINTS_AT, and what generated code needs, up to SCRATCH. The prelude defines
// before::Density, after::Density and rounding().
#pragma once

constexpr int PADDED = OWNED * TEAM;

MW_INLINE i64 chain_index() { return mw::block_index() / CLUSTER; }

// Stands before a chain's kernel.
#if CLUSTER > 1
#define IN_CLUSTERS(name, Args) \
  extern "C" __global__ void __cluster_dims__(CLUSTER, 1, 1) name(const __grid_constant__ Args a);
#else
#define IN_CLUSTERS(name, Args)
#endif
constexpr int THREADS = TEAM / CLUSTER, RESIDENT = CLUSTER > 1 ? 1024 / THREADS : 1;

// `a` has the tables of the generated code, `inputs`, `totals` and `capacity`.
template <class Args> MW_INLINE void ask_rows(const Args& a, real* arena) {
  InPlace unused;
  before::Density(a.before_constants, a.before_indices, arena).evaluate(unused, unused, false);
  if (!SPREADS)
    for (int i = Team::lane(); i < INPUTS; i += TEAM) a.inputs[i * a.capacity + chain_index()] = arena[INPUTS_AT + i];
}

// Leaves the gradient in the arena, and returns the log density.
template <class Args> MW_INLINE double finish_gradient(const Args& a, real* arena) {
  const double rows = a.totals[2 * chain_index()], violations = a.totals[2 * chain_index() + 1];
  const double lost = rounding(arena, a.settings);
  InPlace unused;
  const double rest = after::Density(a.after_constants, a.after_indices, arena).evaluate(unused, unused, true);
  return violations > 0 || rest == -mw::infinity<double>() ? -mw::infinity<double>() : rest + rows + lost;
}
