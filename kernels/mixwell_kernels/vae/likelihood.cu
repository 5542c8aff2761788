// The importance weights of a VAE, with its posterior as the proposal (Burda et al. 2016). A team takes
// one draw, and each row of x has `draws` of them in a row.
#include "vae/elbo_terms.cuh"

struct ProposeArgs {
  const real* heads;  // (rows / draws, 2, dim): the mean and the log variance
  real* z;
  real* log_ratio;    // log p(z) - log q(z | x)
  i64 rows;
  i64 dim;
  i64 draws;
  i64 first_row;      // with first_draw, so that the noise does not depend on how the work is split
  i64 first_draw;
  u64 seed;
};

MW_KERNEL(propose, ProposeArgs, THREADS) {
  const int dim = int(a.dim);
  for_each_row(a.rows, [&](i64 row, bool live) {
    const real* heads = a.heads + row / a.draws * 2 * dim;
    Noise source(nullptr, a.seed, row, a.first_row + row / a.draws, dim);
    source.random.iteration = u32(a.first_draw + row % a.draws);
    Sum total[1] = {};
    for (int first = first_column(); first < dim; first += PIECE_STRIDE) {
      const Piece mean = load(heads, first, dim), log_var = load(heads + dim, first, dim);
      const Piece noise = source.piece(first);
      Piece z;
      real sum = 0;
      MW_EACH(reduction(+ : sum))
      for (int i = 0; i < WIDTH; ++i) {
        z[i] = mean[i] + mw::fast_exp(real(0.5) * log_var[i]) * noise[i];
        sum += log_var[i] + (noise[i] - z[i]) * (noise[i] + z[i]);
      }
      total[0] += sum;
      if (live) store(a.z + row * dim, first, dim, z);
    }
    mw::sum_in_step<TEAM>(total);
    if (live && Team::lane() == 0) a.log_ratio[row] = real(0.5) * real(total[0]);
  });
}

struct WeighArgs {
  const real* logits;  // (rows, dim)
  const real* bias;
  const real* x;       // (rows / draws, dim)
  const real* log_ratio;
  double* log_weights;
  i64 rows;
  i64 dim;
  i64 draws;
};

MW_KERNEL(weigh, WeighArgs, THREADS) {
  const int dim = int(a.dim);
  for_each_row(a.rows, [&](i64 row, bool live) {
    const real recon = cross_entropy(a.logits + row * dim, a.bias, a.x + row / a.draws * dim, dim);
    if (live && Team::lane() == 0) a.log_weights[row] = double(a.log_ratio[row]) - recon;
  });
}
