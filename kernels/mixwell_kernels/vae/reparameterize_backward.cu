// The gradients of reparameterised draws and of their log q.
//
// SPLIT neighbouring members of a team share a piece and take its components in turn. Short
// rows need that for a warp's stores to fall side by side.
#include "vae/draw.cuh"

struct BackwardArgs {
  const real* mu;
  const real* log_var;
  const real* logits;
  const real* noise;
  const i64* chosen;       // null for a single Gaussian
  const real* scores;      // likewise
  const real* grad_z;      // null stands for zero
  const real* grad_log_q;  // likewise
  real* grad_mu;
  real* grad_log_var;
  real* grad_logits;       // null, or (rows, count)
  i64 rows;
  i64 count;
  i64 dim;
  i64 logits_stride;
  u64 seed;
};

// The chosen component's residual is the noise, whatever its parameters, so its direct and
// pathwise terms cancel. They are left out rather than subtracted.
MW_KERNEL(backward, BackwardArgs, THREADS) {
  const int count = int(a.count), dim = int(a.dim), turn = Team::lane() % SPLIT;
  for_each_row(a.rows, [&](i64 row, bool live) {
    const i64 start = row * count * dim;
    const int chosen = a.chosen ? int(a.chosen[row]) : 0;
    const i64 chosen_start = start + chosen * dim;
    const Noise noise(a.noise, a.seed, row, row, dim);
    const Weights responsibilities(a.scores ? a.scores + row * count : nullptr, count);
    const real grad_log_q = a.grad_log_q ? a.grad_log_q[row] : 0;

    for (int column = 0; column < dim; column += PIECE_STRIDE / SPLIT) {
      const int first = column + Team::lane() / SPLIT * WIDTH;
      const Draw draw(a.mu + chosen_start, a.log_var + chosen_start, noise, first, dim);
      Piece grad_z = a.grad_z && turn == 0 ? load(a.grad_z + row * dim, first, dim) : Piece{};
      Piece grad_mean, grad_log_var;
      for (int index = turn; live && index < count - 1; index += SPLIT) {
        const int k = index + (index >= chosen);
        const i64 at = start + k * dim;
        const Piece mean = load(a.mu + at, first, dim), log_var = load(a.log_var + at, first, dim);
        const real share = grad_log_q * responsibilities[k];
        MW_EACH()
        for (int i = 0; i < WIDTH; ++i) {
          real inverse_scale = mw::fast_exp(real(-0.5) * log_var[i]);
          real residual = (draw.mean[i] - mean[i] + draw.step[i]) * inverse_scale;
          // A residual may overflow where the responsibility is zero.
          grad_mean[i] = share == 0 ? 0 : share * residual * inverse_scale;
          grad_log_var[i] = share == 0 ? 0 : real(0.5) * share * (residual * residual - 1);
          grad_z[i] -= grad_mean[i];
        }
        store(a.grad_mu + at, first, dim, grad_mean);
        store(a.grad_log_var + at, first, dim, grad_log_var);
      }
      mw::sum_in_step<SPLIT>(grad_z.value);
      if (!live || turn != 0) continue;
      const real share = grad_log_q * responsibilities[chosen];
      MW_EACH()
      for (int i = 0; i < WIDTH; ++i) grad_log_var[i] = real(0.5) * (grad_z[i] * draw.step[i] - share);
      store(a.grad_mu + chosen_start, first, dim, grad_z);
      store(a.grad_log_var + chosen_start, first, dim, grad_log_var);
    }

    if (!live || !a.grad_logits) return;
    const Weights weights(a.logits + row * a.logits_stride, count);
    for (int k = Team::lane(); k < count; k += TEAM)
      a.grad_logits[row * count + k] = grad_log_q * (responsibilities[k] - weights[k]);
  });
}
