// Many climbs to peaks of a density by L-BFGS, between launches that evaluate it. A block takes one climb's
// last trial, decides, and writes its next. Constants: THREADS and MEMORY (of the history).
#include "runtime/two_loop.cuh"

using Block = mw::Team<THREADS>;

struct Climb {  // CLIMB_FIELDS in climb.py
  double done, height;
  double steps;          // that were accepted, the start included
  double slope, length;  // of the trial, along the direction
  double pairs;          // added to the history since it was last cleared
  double quiet;          // steps in a row that gained next to nothing
};

struct ClimbArgs {
  const i64* active;     // the climb of each block
  double* climbs;        // a Climb for each, at first all zero
  double* vectors;       // (climbs, 3 + 2 MEMORY, dim): the best point, and then working space
  double* points;        // (blocks, dim)
  const double* values;  // at the points
  const double* slopes;
  // Each run of `set_size` climbs has a row of these two.
  const double* anchors;  // a start with no density is drawn towards it
  const double* scales;   // the usual width of a mode
  i64 set_size;
  i64 dim;
  double tolerance;      // the rise that is not worth another step
};

struct Space {
  const ClimbArgs& a;
  double* rows;
  const double* scales;

  MW_INLINE double* best() const { return rows; }
  MW_INLINE double* gradient() const { return rows + a.dim; }
  MW_INLINE double* direction() const { return rows + 2 * a.dim; }
  MW_INLINE double* move(int pair) const { return rows + (3 + 2 * (pair % MEMORY)) * a.dim; }
  MW_INLINE double* fall(int pair) const { return move(pair) + a.dim; }
  MW_INLINE double preconditioner(i64 j) const { return scales[j] * scales[j]; }
  template <class Visit> MW_INLINE void each(Visit visit) const {
    for (i64 j = Block::lane(); j < a.dim; j += THREADS) visit(j);
  }
};

MW_KERNEL(climb, ClimbArgs, THREADS) {
  const i64 slot = mw::block_index(), number = a.active[slot];
  Climb c = reinterpret_cast<Climb*>(a.climbs)[number];
  Block::sync();
  if (c.done) return;
  const i64 row = number / a.set_size * a.dim;
  const Space space{a, a.vectors + number * (3 + 2 * MEMORY) * a.dim, a.scales + row};
  double *point = a.points + slot * a.dim, *best = space.best(), *gradient = space.gradient();
  const double *slopes = a.slopes + slot * a.dim, value = a.values[slot];

  double sums[3] = {};
  space.each([&](i64 j) {
    const double step = c.steps ? point[j] - best[j] : 0;
    sums[0] += slopes[j] * slopes[j] * space.preconditioner(j);
    sums[1] += step * slopes[j], sums[2] += step * step / space.preconditioner(j);
  });
  Block::sum_each(sums);
  const bool usable = mw::is_finite(value + sums[0]);
  if (!c.steps && !usable) {
    space.each([&](i64 j) { point[j] = a.anchors[row + j] + (point[j] - a.anchors[row + j]) / 4; });
    return;
  }

  const double rise = value - c.height, promised = c.length * c.slope;
  if (!c.steps || (usable && rise >= 1e-4 * promised)) {
    const bool curved = c.steps && sums[1] < 0.999 * promised;
    space.each([&](i64 j) {
      if (curved) space.move(int(c.pairs))[j] = point[j] - best[j], space.fall(int(c.pairs))[j] = gradient[j] - slopes[j];
      best[j] = point[j], gradient[j] = slopes[j];
    });
    c.pairs = curved ? c.pairs + 1 : 0;
    c.slope = two_loop_direction<Block>(space, int(c.pairs));
    // Out in an exponential tail, Newton's steps are all about 1 long. There, and with no curvature, steps grow.
    if (curved) c.length = c.pairs > 1 && sums[1] > 0.3 * promised ? mw::min(2 * mw::max(c.length, 0.5), 64.0) : 1;
    else c.length = (c.steps ? 4 * mw::sqrt(sums[2]) : 1) / mw::sqrt(c.slope);
    c.quiet = c.steps && mw::max(rise, c.slope) < a.tolerance ? c.quiet + 1 : 0;
    c.height = value, ++c.steps;
  } else {
    c.length *= usable ? mw::min(mw::max(0.5 * promised / (promised - rise), 0.1), 0.5) : 0.1;
  }
  c.done = c.quiet == 2 || !(c.length * c.slope > 1e-4 * a.tolerance);
  if (!c.done) space.each([&](i64 j) { point[j] = best[j] + c.length * space.direction()[j]; });
  if (Block::lane() == 0) reinterpret_cast<Climb*>(a.climbs)[number] = c;
}
