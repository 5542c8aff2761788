// The arguments of a sweep: one pass over rows, which scores them or sums their statistics.
// tiles.cu, vectors.cpp and incomplete.cu each implement it. Rows are `stored`; arithmetic is `real`.
#pragma once
#include "mixture/layout.cuh"

struct SweepArgs {
  const stored* x;
  const double* row_weights;     // null for equal weights
  const mixture::Chunk* chunks;  // one for each block
  const mixture::Control* controls;
  const double* records;
  const real* panels;            // the parameters as update.cu packs them
  double* partials;              // each block's statistics; null to score instead
  double* log_densities;         // each of these three may be null
  i64* labels;
  stored* probabilities;
  i64 components;
  i64 dim;
  i64 panel_stride;              // between fits
};

namespace mixture {

// Writes what was asked for about one row, given its components' log terms `stride` apart.
MW_INLINE void write_scores(const SweepArgs& a, i64 row, const real* terms, int stride, double peak_offset) {
  int best = 0;
  for (int k = 1; k < a.components; ++k)
    if (terms[k * stride] > terms[best * stride]) best = k;
  real largest = terms[best * stride], sum = 0;
  for (int k = 0; k < a.components; ++k) sum += mw::fast_exp(terms[k * stride] - largest);
  if (a.log_densities) a.log_densities[row] = double(largest) + double(mw::log(sum)) + peak_offset;
  if (a.labels) a.labels[row] = best;
  if (a.probabilities) {
    for (int k = 0; k < a.components; ++k)
      a.probabilities[row * a.components + k] = stored(mw::fast_exp(terms[k * stride] - largest) / sum);
  }
}

}  // namespace mixture
