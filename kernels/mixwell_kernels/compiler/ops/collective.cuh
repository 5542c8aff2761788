// Sums that a team makes together, for generated code.
#pragma once
#include "runtime/vector.cuh"

// Sums rows by group. On the GPU the rows are sorted by group and each lane has one run of them,
// so group + lane names a slot that no other lane writes: no atomics, and the cost does not depend
// on the number of groups. On the CPU the slot is the group.
template <int GROUPS> struct GroupSums {
  real *sums, *partials;  // GROUPS, and GROUPS + TEAM
  real running = 0;
  int current = -1;

  MW_INLINE GroupSums(real* sums, real* partials) : sums(sums), partials(partials) {
    if (!MW_GPU)
      for (int group = 0; group < GROUPS; ++group) sums[group] = 0;
  }

  MW_INLINE void add(int slot, real value) {
    if (MW_GPU) {
      running = (slot == current ? running : real(0)) + value;
      partials[current = slot] = running;
    } else {
      sums[slot] += value;
    }
  }

  // After a sync. `bounds` holds each group's first slot, then each group's end.
  MW_INLINE void finish(const int* bounds) {
    if (!MW_GPU) return;
    for (int group = Team::lane(); group < GROUPS; group += TEAM) {
      real sum = 0;
      MW_UNROLL_BY(1)
      for (int slot = bounds[group], end = bounds[GROUPS + group]; slot < end; ++slot) sum += partials[slot];
      sums[group] = sum;
    }
  }
};

// Running sums along each row, in place. `carries` has TEAM entries.
template <int ROWS, int LENGTH> MW_INLINE void running_sums(real* values, real* carries) {
  if constexpr (ROWS * 4 >= TEAM || LENGTH < 32) {
    for (int row = Team::lane(); row < ROWS; row += TEAM) {
      real sum = 0;
      for (int i = row * LENGTH; i < (row + 1) * LENGTH; ++i) values[i] = sum += values[i];
    }
  } else {
    constexpr int SHARE = (LENGTH + TEAM - 1) / TEAM;
    const int begin = Team::lane() * SHARE, end = mw::min(begin + SHARE, LENGTH);
    for (real* row = values; row < values + ROWS * LENGTH; row += LENGTH) {
      real sum = 0, before = 0;
      for (int i = begin; i < end; ++i) row[i] = sum += row[i];
      carries[Team::lane()] = sum;
      Team::sync();
      for (int lane = 0; lane < Team::lane() && begin < end; ++lane) before += carries[lane];
      for (int i = begin; i < end; ++i) row[i] += before;
      Team::sync();
    }
  }
}

constexpr int square_root_above(int n, int root = 1) { return root * root >= n ? root : square_root_above(n, root + 1 + root / 8); }

// values[i] += factors[i - 1] * values[i - 1] along each row, in place. With STEADY, a row has one factor.
// Each member composes a run of steps, learns its start from the runs before it, and runs them again.
// `runs` has 2 * TEAM entries.
template <int ROWS, int LENGTH, bool STEADY> MW_INLINE void linear_recurrence(real* values, const real* factors, real* runs) {
  auto factor = [=](int row, int i) { return STEADY ? factors[row] : factors[row * (LENGTH - 1) + i - 1]; };
  auto advance = [=](int row, int begin, int end, real state) {
    for (int i = begin; i < end; ++i) values[row * LENGTH + i] = state = factor(row, i) * state + values[row * LENGTH + i];
  };
  if constexpr (ROWS * 4 >= TEAM || LENGTH < 32) {
    for (int row = Team::lane(); row < ROWS; row += TEAM) advance(row, 1, LENGTH, values[row * LENGTH]);
  } else {
    // An odd share keeps members on different banks of shared memory.
    constexpr int EVEN = (LENGTH + TEAM - 2) / TEAM, BALANCED = square_root_above(LENGTH / 3);
    constexpr int SHARE = (EVEN > BALANCED ? EVEN : BALANCED) | 1;
    const int begin = 1 + Team::lane() * SHARE, end = mw::min(begin + SHARE, LENGTH);
    MW_UNROLL_BY(1)
    for (int row = 0; row < ROWS; ++row) {
      real product = 1, sum = 0, state = values[row * LENGTH];
      for (int i = begin; i < end; ++i) product *= factor(row, i), sum = factor(row, i) * sum + values[row * LENGTH + i];
      runs[Team::lane()] = product, runs[TEAM + Team::lane()] = sum;
      Team::sync();
      // A run's product may overflow where the state that it meets is zero.
      for (int lane = 0; lane < Team::lane() && begin < end; ++lane)
        state = (state == 0 ? real(0) : runs[lane] * state) + runs[TEAM + lane];
      advance(row, begin, end, state);
      Team::sync();
    }
  }
}
