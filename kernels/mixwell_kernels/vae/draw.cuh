// A draw from a mixture of diagonal Gaussians, as the forward and backward kernels both see it.
//
// Nothing is computed from the rounded z. The distance to another component is the difference
// of the means plus the step, which stays exact under large offsets and tiny variances.
#pragma once
#include "vae/rows.cuh"

// The softmax of a row of logits. Null stands for equal weights.
struct Weights {
  const real* logits;
  int count;
  real peak, total;

  MW_INLINE Weights(const real* logits, int count)
      : logits(logits), count(count), peak(mw::lowest<real>()), total(0) {
    for (int k = 0; k < count; ++k) peak = mw::max(peak, logit(k));
    for (int k = 0; k < count; ++k) total += unnormalised(k);
  }
  MW_INLINE real logit(int k) const { return logits ? logits[k] : 0; }
  MW_INLINE real unnormalised(int k) const { return mw::fast_exp(logit(k) - peak); }
  MW_INLINE real operator[](int k) const { return unnormalised(k) * mw::fast_reciprocal(total); }

  // Inverts the distribution function. Never picks a weight of zero, whatever the rounding.
  MW_INLINE int pick(real uniform) const {
    int chosen = 0;
    real below = 0;
    for (int k = 0; k < count; ++k) {
      real weight = unnormalised(k);
      if (weight > 0 && below <= uniform * total) chosen = k;
      below += weight;
    }
    return chosen;
  }
};

// One piece of a draw: z = mean + step.
struct Draw {
  Piece mean, log_var, noise, step;

  MW_INLINE Draw(const real* means, const real* log_vars, const Noise& source, int first, int dim)
      : mean(load(means, first, dim)), log_var(load(log_vars, first, dim)), noise(source.piece(first)) {
    MW_EACH()
    for (int i = 0; i < WIDTH; ++i) step[i] = mw::fast_exp(real(0.5) * log_var[i]) * noise[i];
  }
};
