// The arguments of every kernel that has a fused density compiled in. FusedDensity.launch fills them.
#pragma once
#include "runtime/vector.cuh"

struct DensityArgs {
  const real* constants;
  const int* indices;
  real* workspace;   // (teams, workspace_size)
  i64 scratch_size;  // of each team, in shared memory
  i64 workspace_size;
};

MW_INLINE Density team_density(const DensityArgs& a) {
  real* scratch = mw::shared_memory<real>() + (BLOCK == TEAM ? 0 : Team::index_in_block() * int(a.scratch_size));
  return Density(a.constants, a.indices, scratch, a.workspace + Team::index() * a.workspace_size);
}
