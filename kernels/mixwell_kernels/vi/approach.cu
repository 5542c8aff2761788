// L-BFGS on a diagonal Gaussian's ELBO, between launches of the density and with no word from the host.
// One block takes the last trial's values and gradients, decides, and writes the next trial's points.
//
// A vector is the means and then the log deviations. A thread touches only its own coordinates.
// Constants: THREADS, PAIRS (of opposite draws) and MEMORY (of the history).
#include "runtime/two_loop.cuh"

using Block = mw::Team<THREADS>;
#define FOR_OWN(i) for (i64 i = Block::lane(); i < a.dim; i += THREADS)
#define FOR_BOTH(j) FOR_OWN(own) for (i64 j = own; j < 2 * a.dim; j += a.dim)

struct Control {
  double done;
  double trials;  // whose points have been written
  double value, slope, length, quiet;
  double pairs;  // added to the history since it was last cleared
};

struct ApproachArgs {
  double* control;       // a Control, at first all zero
  double* vectors;       // (4 + 2 MEMORY, 2 dim): the best point, and then working space, at first all zero
  const double* noise;   // (PAIRS, dim)
  double* points;        // (2 PAIRS, dim)
  const double* values;  // at the points
  const double* slopes;
  i64 dim;
  double tolerance;      // the rise that is not worth another step
};

struct Vectors {
  const ApproachArgs& a;

  MW_INLINE double* row(int index) const { return a.vectors + index * 2 * a.dim; }
  MW_INLINE double* best() const { return row(0); }
  MW_INLINE double* gradient() const { return row(1); }
  MW_INLINE double* direction() const { return row(2); }
  MW_INLINE double* trial_gradient() const { return row(3); }
  MW_INLINE double* move(int pair) const { return row(4 + 2 * (pair % MEMORY)); }
  MW_INLINE double* fall(int pair) const { return move(pair) + 2 * a.dim; }
  MW_INLINE double trial(i64 j, double length) const { return best()[j] + length * direction()[j]; }

  // The trial's ELBO, up to a constant; NaN if it or its gradient is not finite.
  MW_INLINE double measure(double length) const {
    double sums[2] = {};
    for (int draw = Block::lane(); draw < 2 * PAIRS; draw += THREADS) sums[0] += a.values[draw] / (2 * PAIRS);
    FOR_OWN(i) {
      double mean = 0, crossed = 0, log_deviation = trial(a.dim + i, length);
      MW_UNROLL_BY(8)
      for (int pair = 0; pair < PAIRS; ++pair) {
        const double up = a.slopes[pair * a.dim + i], down = a.slopes[(PAIRS + pair) * a.dim + i];
        mean += up + down, crossed += (up - down) * a.noise[pair * a.dim + i];
      }
      trial_gradient()[i] = mean / (2 * PAIRS);
      trial_gradient()[a.dim + i] = mw::exp(log_deviation) * crossed / (2 * PAIRS) + 1;
      sums[0] += log_deviation, sums[1] += mean + trial_gradient()[a.dim + i];
    }
    Block::sum_each(sums);
    return mw::is_finite(sums[0] + sums[1]) ? sums[0] : mw::not_a_number<double>();
  }

  // Makes the trial the best point, and returns the new size of the history.
  MW_INLINE int accept(double length, int pairs) const {
    double sums[2] = {};
    FOR_BOTH(j) {
      const double step = length * direction()[j];
      sums[0] += step * (gradient()[j] - trial_gradient()[j]), sums[1] += j < a.dim ? 0 : step * step;
    }
    Block::sum_each(sums);
    const bool curved = sums[0] > 0, rescaled = sums[1] > 0.25 * a.dim;
    FOR_BOTH(j) {
      if (curved) move(pairs)[j] = length * direction()[j], fall(pairs)[j] = gradient()[j] - trial_gradient()[j];
      best()[j] = trial(j, length), gradient()[j] = trial_gradient()[j];
    }
    return rescaled ? 0 : pairs + curved;
  }

  // Times the gradient, this is each coordinate's own Newton step, with a deviation growing at most tenfold.
  MW_INLINE double preconditioner(i64 j) const {
    const i64 scale = j < a.dim ? a.dim + j : j;
    const double spread = gradient()[scale], curvature = mw::max(1 - spread, 0.01);
    if (j < a.dim) return mw::exp(2 * best()[scale]) / curvature;
    return mw::abs(spread) < 1e-6 ? 0.5 : -0.5 * mw::log(curvature) / spread;
  }

  template <class Visit> MW_INLINE void each(Visit visit) const { FOR_BOTH(j) visit(j); }

  MW_INLINE void write_points(double length) const {
    FOR_OWN(i) {
      const double mean = trial(i, length), deviation = mw::exp(trial(a.dim + i, length));
      MW_UNROLL_BY(8)
      for (int pair = 0; pair < PAIRS; ++pair) {
        const double offset = deviation * a.noise[pair * a.dim + i];
        a.points[pair * a.dim + i] = mean + offset, a.points[(PAIRS + pair) * a.dim + i] = mean - offset;
      }
    }
  }
};

MW_KERNEL(approach, ApproachArgs, THREADS) {
  Control c = *reinterpret_cast<Control*>(a.control);
  Block::sync();
  if (c.done) return;
  const Vectors vectors{a};
  if (c.trials > 0) {
    const double value = vectors.measure(c.length), rise = value - c.value, promised = c.length * c.slope;
    if (c.trials == 1 ? value == value : rise >= 1e-4 * promised) {
      c.pairs = vectors.accept(c.length, int(c.pairs));
      c.value = value, c.slope = two_loop_direction<Block>(vectors, int(c.pairs)), c.length = 1;
      c.quiet = c.trials > 1 && mw::max(rise, c.slope / 2) < a.tolerance ? c.quiet + 1 : 0;
    } else {
      c.length *= rise == rise ? mw::min(mw::max(0.5 * promised / (promised - rise), 0.1), 0.5) : 0.1;
    }
    c.done = c.quiet == 2 || !(c.length * c.slope > 0.01 * a.tolerance);
  }
  if (!c.done) vectors.write_points(c.length);
  ++c.trials;
  if (Block::lane() == 0) *reinterpret_cast<Control*>(a.control) = c;
}
