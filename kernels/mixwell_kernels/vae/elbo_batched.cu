// The kernels that stand between a large batch's matrix products.
#include "vae/elbo_terms.cuh"

struct LatentArgs {
  const real* heads;  // (rows, 2, dim)
  const real* bias;
  const real* noise;  // null, or (rows, dim)
  real* z;
  real* kl;
  i64 rows;
  i64 dim;
  i64 first_row;      // of the whole input, so that the noise does not depend on how it is split
  u64 seed;
};

MW_KERNEL(latent, LatentArgs, THREADS) {
  const int dim = int(a.dim);
  for_each_row(a.rows, [&](i64 row, bool live) {
    const Noise noise(a.noise, a.seed, row, a.first_row + row, dim);
    real kl = draw_latent(a.heads + row * 2 * dim, a.bias, noise, dim, live ? a.z + row * dim : nullptr);
    if (live && Team::lane() == 0) a.kl[row] = kl;
  });
}

struct ReconstructionArgs {
  const real* logits;  // (rows, dim)
  const real* bias;
  const real* x;
  const real* kl;
  real* recon;
  real* elbo;
  u64 mailbox;
  i64 rows;
  i64 dim;
};

MW_KERNEL(reconstruction, ReconstructionArgs, THREADS) {
  const int dim = int(a.dim);
  for_each_row(a.rows, [&](i64 row, bool live) {
    real recon = cross_entropy(a.logits + row * dim, a.bias, a.x + row * dim, dim);
    if (!live || Team::lane() != 0) return;
    a.recon[row] = recon;
    a.elbo[row] = checked(-(recon + a.kl[row]), a.mailbox);
  });
}
