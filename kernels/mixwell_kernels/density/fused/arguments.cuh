// The arguments of every kernel that has a fused density compiled in. FusedDensity.launch fills them.
#pragma once
#include "runtime/vector.cuh"

struct DensityArgs {
  const real* constants;
  const int* indices;
  real* workspace;  // the teams' scratch memory, unless it fits in shared memory
};

MW_INLINE real* team_scratch(real* workspace) {
  if (SCRATCH_IS_SHARED) return mw::shared_memory<real>() + Team::index_in_block() * SCRATCH;
  return workspace + Team::index() * SCRATCH;
}
