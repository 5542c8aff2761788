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

struct RowTotals { double log_density, violations; };

struct ArenaArgs {
  const real* before_constants;
  const int* before_indices;
  const real* after_constants;
  const int* after_indices;
  const double* settings;
  real* arenas;          // (chains, arena_size)
  real* inputs;          // (INPUTS, capacity)
  const double* totals;  // (chains) of RowTotals
  i64 arena_size;
  i64 capacity;
};

MW_INLINE void write_row_inputs(const ArenaArgs& a, real* arena) {
  InPlace unused;
  before::Density(a.before_constants, a.before_indices, arena, nullptr).evaluate(unused, unused, false);
  if (!SPREADS)
    for (int i = Team::lane(); i < INPUTS; i += TEAM) a.inputs[i * a.capacity + chain_index()] = arena[INPUTS_AT + i];
}

// Leaves the gradient in the arena, and returns the log density.
MW_INLINE double finish_gradient(const ArenaArgs& a, real* arena) {
  const RowTotals rows = reinterpret_cast<const RowTotals*>(a.totals)[chain_index()];
  const double lost = rounding(arena, a.settings);
  InPlace unused;
  const double rest = after::Density(a.after_constants, a.after_indices, arena, nullptr).evaluate(unused, unused, true);
  return rows.violations > 0 || rest == -mw::infinity<double>() ? -mw::infinity<double>() : rest + rows.log_density + lost;
}
