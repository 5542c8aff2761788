// Reparameterised draws with log q. GROUP is how many of the components that were not chosen one
// sweep over a row serves; it is 0 for a single Gaussian.
#include "vae/draw.cuh"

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
  u64 mailbox;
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
    a.log_q[row] = checked(log_q, a.mailbox);
    if (a.chosen) a.chosen[row] = chosen;
  });
}
