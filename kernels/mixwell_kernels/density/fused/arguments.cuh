// The arguments of every kernel that has a fused density compiled in. FusedDensity.launch fills them.
#pragma once
#include "runtime/vector.cuh"

struct DensityArgs {
  const real* constants;
  const int* indices;
  real* workspace;   // (teams, workspace_size)
  i64 scratch_size;  // of each team, in shared memory
  i64 workspace_size;
  // If the program's SETS is 1, each run of `set_size` items has a data set, and so tables, of its own.
  i64 set_size;
  i64 constants_stride;
  i64 indices_stride;
};

MW_INLINE Density team_density(const DensityArgs& a, i64 set = 0) {
  real* scratch = mw::shared_memory<real>() + (BLOCK == TEAM ? 0 : Team::index_in_block() * int(a.scratch_size));
  return Density(a.constants + set * a.constants_stride, a.indices + set * a.indices_stride, scratch, a.workspace + Team::index() * a.workspace_size);
}
