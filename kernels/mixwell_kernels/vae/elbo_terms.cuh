// The two stages of a VAE's ELBO that are not matrix products. A team runs each on one row, and
// adds the bias of the layer before.
#pragma once
#include "vae/rows.cuh"

// Draws z, and returns the KL divergence from the standard normal. `heads` and `bias` hold the
// mean and then the log variance.
MW_INLINE real draw_latent(const real* heads, const real* bias, const Noise& source, int dim, real* z_row) {
  Sum total[1] = {};
  for (int first = first_column(); first < dim; first += PIECE_STRIDE) {
    const Piece means = load(heads, first, dim), log_vars = load(heads + dim, first, dim);
    const Piece mean_bias = load(bias, first, dim), log_var_bias = load(bias + dim, first, dim);
    const Piece noise = source.piece(first);
    Piece z;
    real sum = 0;
    MW_EACH(reduction(+ : sum))
    for (int i = 0; i < WIDTH; ++i) {
      real mean = means[i] + mean_bias[i], log_var = log_vars[i] + log_var_bias[i];
      z[i] = mean + mw::fast_exp(real(0.5) * log_var) * noise[i];
      // expm1 keeps a collapsed posterior's small KL. The last term passes on bad noise,
      // which the next layer's ReLU could hide.
      sum += mean * mean + (mw::expm1(log_var) - log_var) + z[i] * 0;
    }
    total[0] += sum;
    if (z_row) store(z_row, first, dim, z);
  }
  mw::sum_in_step<TEAM>(total);
  return real(0.5) * real(total[0]);
}

// The binary cross-entropy, taken from the logits, where it cannot saturate. A value of x outside
// [0, 1] makes it NaN.
MW_INLINE real cross_entropy(const real* logit_row, const real* bias_row, const real* x_row, int dim) {
  Sum total[1] = {};
  MW_UNROLL_BY(2)
  for (int first = first_column(); first < dim; first += PIECE_STRIDE) {
    const Piece logits = load(logit_row, first, dim), bias = load(bias_row, first, dim);
    const Piece x = load(x_row, first, dim);
    real sum = 0;
    MW_EACH(reduction(+ : sum))
    for (int i = 0; i < WIDTH; ++i) {
      real logit = logits[i] + bias[i];
      real loss = (real(logit > 0) - x[i]) * logit + mw::log1p(mw::fast_exp(-mw::abs(logit)));
      loss = (x[i] >= 0) & (x[i] <= 1) ? loss : mw::not_a_number<real>();
      sum += WHOLE || first + i < dim ? loss : 0;
    }
    total[0] += sum;
  }
  mw::sum_in_step<TEAM>(total);
  return real(total[0]);
}
