// Reparameterised draws from a mixture of diagonal Gaussians, with log q, and their gradients.
// GROUP is how many of the components that were not chosen one sweep over a row serves; it is
// 0 for a single Gaussian.
//
// Nothing is computed from the rounded z. The distance to another component is the difference
// of the means plus the step, which stays exact under large offsets and tiny variances.
#include "variational/rows.cuh"

// The softmax of a row of logits. Null stands for equal weights.
struct Weights {
  const real* logits;
  int count;
  real peak, total;

  MW_INLINE Weights(const real* logits, int count) : logits(logits), count(count), peak(mw::lowest<real>()), total(0) {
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

struct ForwardArgs {
  const real* mu;       // (rows, count, dim)
  const real* log_var;
  const real* logits;   // null, or a row of `count` every logits_stride
  const real* noise;    // null, or (rows, dim)
  const i64* given;     // null, or each row's component
  real* z;
  real* log_q;
  i64* chosen;          // null for a single Gaussian
  real* scores;         // null, or (rows, count): the logits of the responsibilities
  int* fault;           // null, or set when a result is not finite
  i64 rows;
  i64 count;
  i64 dim;
  i64 logits_stride;
  u64 seed;
};

// Minus twice the log of a component's density over the chosen one's, for one piece. Taking the
// difference term by term keeps responsibilities accurate in long rows.
MW_INLINE real excess(const Draw& draw, const Piece& mean, const Piece& log_var) {
  real sum = 0;
  MW_EACH(reduction(+ : sum))
  for (int i = 0; i < WIDTH; ++i) {
    real residual = (draw.mean[i] - mean[i] + draw.step[i]) * mw::fast_exp(real(-0.5) * log_var[i]);
    real invalid = (mean[i] + log_var[i]) * 0;  // NaN for an infinity, which would pass as a density of zero
    sum += (residual * residual - draw.noise[i] * draw.noise[i]) + (log_var[i] - draw.log_var[i]) + invalid;
  }
  return sum;
}

MW_KERNEL(forward, ForwardArgs, THREADS) {
  const int count = GROUP ? int(a.count) : 1, dim = int(a.dim);
  for_each_row(a.rows, [&](i64 row, bool live) {
    const bool leader = live && Team::lane() == 0;
    const real *means = a.mu + row * count * dim, *log_vars = a.log_var + row * count * dim;
    const Noise noise(a.noise, a.seed, row, row, dim);
    const Weights weights(a.logits ? a.logits + row * a.logits_stride : nullptr, count);

    int chosen = 0;
    bool valid = true;
    if (a.given) {
      valid = a.given[row] >= 0 && a.given[row] < count;
      chosen = valid ? int(a.given[row]) : 0;
    } else if (GROUP) {
      mw::Random random{a.seed, mw::Purpose::component_choice, u64(row), 0};
      chosen = weights.pick(mw::to_uniform<real>(random.bits(0).word[0]));
    }
    auto other = [&](int index) { return index + (index >= chosen); };

    real own = 0, peak = mw::lowest<real>(), total = 0;
    auto add_score = [&](int k, real log_ratio) {
      real score = weights.logit(k) - weights.peak + log_ratio;
      mw::add_log_term(score, peak, total);
      if (a.scores && leader) a.scores[row * count + k] = score;
    };
    add_score(chosen, 0);

    int done = 0;
    do {
      Sum sums[GROUP + 1] = {};  // the last is the chosen component's own
      for (int first = first_column(); first < dim; first += PIECE_STRIDE) {
        const Draw draw(means + chosen * dim, log_vars + chosen * dim, noise, first, dim);
        MW_UNROLL
        for (int g = 0; g < GROUP; ++g) {
          // The GPU repeats the last component rather than branch, so that all its loads overlap.
          if (!MW_GPU && done + g >= count - 1) break;
          int start = other(mw::min(done + g, count - 2)) * dim;
          sums[g] += excess(draw, load(means + start, first, dim), load(log_vars + start, first, dim));
        }
        if (done > 0) continue;
        Piece z;
        real sum = 0;
        MW_EACH(reduction(+ : sum))
        for (int i = 0; i < WIDTH; ++i) {
          z[i] = draw.mean[i] + draw.step[i];
          sum += draw.noise[i] * draw.noise[i] + draw.log_var[i] + z[i] * 0;  // NaN if z overflowed
        }
        sums[GROUP] += sum;
        if (live) store(a.z + row * dim, first, dim, z);
      }
      mw::sum_in_step<TEAM>(sums);
      if (done == 0) own = real(Sum(-0.5) * (sums[GROUP] + dim * Sum(mw::LOG_2PI)));
      MW_UNROLL
      for (int g = 0; g < GROUP; ++g)
        if (done + g < count - 1) add_score(other(done + g), real(-0.5) * real(sums[g]));
      done += GROUP;
    } while (done < count - 1);

    if (!leader) return;
    real log_q = valid ? own + peak + mw::log(total / weights.total) : mw::not_a_number<real>();
    a.log_q[row] = log_q;
    if (a.chosen) a.chosen[row] = chosen;
    if (a.fault && !mw::is_finite(log_q)) *a.fault = 1;
  });
}

struct BackwardArgs {
  const real* mu;
  const real* log_var;
  const real* logits;
  const real* noise;
  const i64* chosen;
  const real* scores;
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
  const int count = GROUP ? int(a.count) : 1, dim = int(a.dim);
  for_each_row(a.rows, [&](i64 row, bool live) {
    if (!live) return;
    const i64 start = row * count * dim;
    const int chosen = GROUP ? int(a.chosen[row]) : 0;
    const i64 chosen_start = start + chosen * dim;
    const Noise noise(a.noise, a.seed, row, row, dim);
    const Weights responsibilities(GROUP ? a.scores + row * count : nullptr, count);
    const real grad_log_q = a.grad_log_q ? a.grad_log_q[row] : 0;

    for (int first = first_column(); first < dim; first += PIECE_STRIDE) {
      const Draw draw(a.mu + chosen_start, a.log_var + chosen_start, noise, first, dim);
      Piece grad_z = a.grad_z ? load(a.grad_z + row * dim, first, dim) : Piece{};
      Piece grad_mean, grad_log_var;
      for (int index = 0; index < count - 1; ++index) {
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
      const real share = grad_log_q * responsibilities[chosen];
      MW_EACH()
      for (int i = 0; i < WIDTH; ++i) grad_log_var[i] = real(0.5) * (grad_z[i] * draw.step[i] - share);
      store(a.grad_mu + chosen_start, first, dim, grad_z);
      store(a.grad_log_var + chosen_start, first, dim, grad_log_var);
    }

    if (!a.grad_logits) return;
    const Weights weights(a.logits + row * a.logits_stride, count);
    for (int k = Team::lane(); k < count; k += TEAM)
      a.grad_logits[row * count + k] = grad_log_q * (responsibilities[k] - weights[k]);
  });
}
