// The functions that a row can call.
#pragma once
#include "compiler/ops/distribution_functions.cuh"
#include "compiler/ops/special.cuh"

// mw::softplus without its branch, which would keep a lane's rows from overlapping.
template <class T> MW_INLINE T flat_softplus(T x) {
  if constexpr (!MW_GPU || sizeof(T) == 8) return mw::softplus(x);
  const T small = mw::fast_exp(-mw::abs(x)), series = small * (1 - T(0.5) * small), logarithm = mw::fast_log(1 + small);
  return mw::max(x, T(0)) + (small < T(0.003) ? series : logarithm);
}
