// Sums that a team makes together, for generated code.
#pragma once
#include "runtime/vector.cuh"

// Sums rows by group. On the GPU the rows are sorted by group and each lane has one run of them,
// so group + lane names a slot that no other lane writes: no atomics, and the cost does not depend
// on the number of groups. On the CPU the slot is the group.
struct GroupSums {
  real *sums, *partials;  // groups, and groups + TEAM
  int groups;
  real running = 0;
  int current = -1;

  MW_INLINE GroupSums(real* sums, real* partials, int groups) : sums(sums), partials(partials), groups(groups) {
    if (!MW_GPU)
      for (int group = 0; group < groups; ++group) sums[group] = 0;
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
    for (int group = Team::lane(); group < groups; group += TEAM) {
      real sum = 0;
      MW_UNROLL_BY(1)
      for (int slot = bounds[group], end = bounds[groups + group]; slot < end; ++slot) sum += partials[slot];
      sums[group] = sum;
    }
  }
};

// Running sums along each row, in place. `carries` has TEAM entries.
MW_INLINE void running_sums(real* values, real* carries, int rows, int length) {
  if (rows * 4 >= TEAM || length < 32) {
    for (int row = Team::lane(); row < rows; row += TEAM) {
      real sum = 0;
      for (int i = row * length; i < (row + 1) * length; ++i) values[i] = sum += values[i];
    }
  } else {
    const int share = (length + TEAM - 1) / TEAM;
    const int begin = Team::lane() * share, end = mw::min(begin + share, length);
    for (real* row = values; row < values + rows * length; row += length) {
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


// values[i] += factors[i - 1] * values[i - 1] along each row, in place. With STEADY, a row has one factor.
// Each member composes a run of steps, learns its start from the runs before it, and runs them again.
// `runs` has 2 * TEAM entries.
template <bool STEADY>
MW_INLINE void linear_recurrence(real* values, const real* factors, real* runs, int rows, int length) {
  auto factor = [=](int row, int i) { return STEADY ? factors[row] : factors[row * (length - 1) + i - 1]; };
  auto advance = [=](int row, int begin, int end, real state) {
    for (int i = begin; i < end; ++i) values[row * length + i] = state = factor(row, i) * state + values[row * length + i];
  };
  if (rows * 4 >= TEAM || length < 32) {
    for (int row = Team::lane(); row < rows; row += TEAM) advance(row, 1, length, values[row * length]);
  } else {
    // The root balances a member's own steps against the runs before it. An odd share keeps members on
    // different banks of shared memory.
    const int share = mw::max((length + TEAM - 2) / TEAM, int(mw::sqrt(float(length / 3)))) | 1;
    const int begin = 1 + Team::lane() * share, end = mw::min(begin + share, length);
    MW_UNROLL_BY(1)
    for (int row = 0; row < rows; ++row) {
      real product = 1, sum = 0, state = values[row * length];
      for (int i = begin; i < end; ++i) product *= factor(row, i), sum = factor(row, i) * sum + values[row * length + i];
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
