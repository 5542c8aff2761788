// The direction of an L-BFGS step uphill (Nocedal and Wright 2006, algorithm 7.4), taken by one team.
//
// `Space` has the vectors gradient() and direction(), the history move(pair) and fall(pair) (of the gradient),
// a diagonal preconditioner(j), and each(visit), which visits the coordinates that this thread owns.
// The program defines MEMORY.
#pragma once
#include "runtime/team.cuh"

// Sets the direction, and returns the slope along it. The history holds the last MEMORY of `pairs`.
template <class Team, class Space> MW_INLINE double two_loop_direction(const Space& space, int pairs) {
  const int oldest = mw::max(pairs - MEMORY, 0);
  double factors[MEMORY], curvatures[MEMORY], *along = space.direction(), stretch = 1;
  space.each([&](i64 j) { along[j] = space.gradient()[j]; });
  for (int pair = pairs - 1; pair >= oldest; --pair) {
    const double *moved = space.move(pair), *fell = space.fall(pair);
    double sums[3] = {};
    space.each([&](i64 j) {
      sums[0] += moved[j] * along[j], sums[1] += moved[j] * fell[j];
      if (pair == pairs - 1) sums[2] += fell[j] * fell[j] * space.preconditioner(j);
    });
    Team::sum_each(sums);
    if (pair == pairs - 1) stretch = sums[1] / sums[2];
    const double factor = factors[pair - oldest] = sums[0] / (curvatures[pair - oldest] = sums[1]);
    space.each([&](i64 j) { along[j] -= factor * fell[j]; });
  }
  space.each([&](i64 j) { along[j] *= stretch * space.preconditioner(j); });
  for (int pair = oldest; pair < pairs; ++pair) {
    double sum = 0;
    space.each([&](i64 j) { sum += space.fall(pair)[j] * along[j]; });
    const double factor = factors[pair - oldest] - Team::sum(sum) / curvatures[pair - oldest];
    space.each([&](i64 j) { along[j] += factor * space.move(pair)[j]; });
  }
  double slope = 0;
  space.each([&](i64 j) { slope += space.gradient()[j] * along[j]; });
  return Team::sum(slope);
}
