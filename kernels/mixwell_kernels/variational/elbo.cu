// The two stages of a VAE's ELBO that are not matrix products. Each adds its layer's bias.
#include "variational/rows.cuh"

struct LatentArgs {
  const real* heads;  // (rows, 2, dim): the mean and the log variance
  const real* bias;   // (2, dim)
  const real* noise;  // null, or (rows, dim)
  real* z;
  real* kl;
  i64 rows;
  i64 dim;
  i64 first_row;      // of the whole input, so that the noise does not depend on how it is split
  u64 seed;
};

// Draws z, and sums the KL divergence from the standard normal.
MW_KERNEL(latent, LatentArgs, THREADS) {
  const int dim = int(a.dim);
  for_each_row(a.rows, [&](i64 row, bool live) {
    const real* heads = a.heads + row * 2 * dim;
    const Noise source(a.noise, a.seed, row, a.first_row + row, dim);
    Sum total[1] = {};
    for (int first = first_column(); first < dim; first += PIECE_STRIDE) {
      const Piece means = load(heads, first, dim), log_vars = load(heads + dim, first, dim);
      const Piece mean_bias = load(a.bias, first, dim), log_var_bias = load(a.bias + dim, first, dim);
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
      if (live) store(a.z + row * dim, first, dim, z);
    }
    mw::sum_in_step<TEAM>(total);
    if (live && Team::lane() == 0) a.kl[row] = real(0.5) * real(total[0]);
  });
}

struct ReconstructionArgs {
  const real* logits;  // (rows, dim)
  const real* bias;
  const real* x;
  const real* kl;
  real* recon;
  real* elbo;
  int* fault;          // null, or set when a result is not finite
  i64 rows;
  i64 dim;
};

// Sums the binary cross-entropy from the logits, where it cannot saturate. A value of x outside
// [0, 1] makes its row NaN.
MW_KERNEL(reconstruction, ReconstructionArgs, THREADS) {
  const int dim = int(a.dim);
  for_each_row(a.rows, [&](i64 row, bool live) {
    Sum total[1] = {};
    MW_UNROLL_BY(2)
    for (int first = first_column(); first < dim; first += PIECE_STRIDE) {
      const Piece logits = load(a.logits + row * dim, first, dim), x = load(a.x + row * dim, first, dim);
      const Piece bias = load(a.bias, first, dim);
      real sum = 0;
      MW_EACH(reduction(+ : sum))
      for (int i = 0; i < WIDTH; ++i) {
        real logit = logits[i] + bias[i];
        real loss = ((logit > 0 ? 1 : 0) - x[i]) * logit + mw::log1p(mw::fast_exp(-mw::abs(logit)));
        loss = (x[i] >= 0) & (x[i] <= 1) ? loss : mw::not_a_number<real>();
        sum += WHOLE || first + i < dim ? loss : 0;
      }
      total[0] += sum;
    }
    mw::sum_in_step<TEAM>(total);
    if (!live || Team::lane() != 0) return;
    real recon = real(total[0]), elbo = -(recon + a.kl[row]);
    a.recon[row] = recon;
    a.elbo[row] = elbo;
    if (a.fault && !mw::is_finite(elbo)) *a.fault = 1;
  });
}
