// Sums that a team makes together, for generated code.
#pragma once
#include "mcmc/vector.cuh"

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
