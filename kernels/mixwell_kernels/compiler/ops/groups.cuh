// Splits a team into groups that each take whole matrices of a batch.
//
// A group syncs by itself, so its number of iterations may follow its own matrix, even where the teams of a warp
// otherwise keep in step. The team meets again at the sync that follows every routine.
#pragma once
#include "compiler/ops/matrices.cuh"

template <bool WHOLE, int SIZE> struct GroupType { using type = mw::Team<SIZE>; };
template <int SIZE> struct GroupType<true, SIZE> { using type = Team; };

// One matrix has work for USEFUL members. A group is part of a warp, a warp, or the whole team.
template <int BATCH, int USEFUL> struct Groups {
  static constexpr int AVAILABLE = largest_power_of_two(TEAM / largest_power_of_two(2 * BATCH - 1));
  static constexpr int WANTED = largest_power_of_two(USEFUL < AVAILABLE ? USEFUL : AVAILABLE);
  static constexpr int SIZE = WANTED > 32 ? TEAM : WANTED, COUNT = TEAM / SIZE;
  using Group = typename GroupType<(SIZE > 32), SIZE>::type;

  static MW_INLINE int index() { return Team::lane() / SIZE; }

  // Shares out the numbers below LENGTH, and then syncs.
  template <int LENGTH, class Visit> static MW_INLINE void each(Visit visit) {
    if constexpr (SIZE == 1 && LENGTH <= 16) {
      MW_UNROLL
      for (int at = 0; at < LENGTH; ++at) visit(at);
    } else {
      ROLLED
      for (int at = Group::lane(); at < LENGTH; at += SIZE) visit(at);
    }
    Group::sync();
  }

  // The largest of LENGTH values that are not negative, or NaN if one is.
  template <int LENGTH, class Value> static MW_INLINE real largest(Value value) {
    real most[1] = {0};
    const typename Group::Larger larger;
    each<LENGTH>([&](int at) { most[0] = larger(most[0], real(value(at))); });
    Group::reduce(most, larger);
    return most[0];
  }
};

#define FOR_GROUP_MATRICES(m) ROLLED for (int m = Share::index(); m < BATCH; m += Share::COUNT)

constexpr real MACHINE_EPSILON = sizeof(real) == 4 ? 0x1p-23 : 0x1p-52;
