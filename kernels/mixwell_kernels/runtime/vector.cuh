// A chain's vectors, spread over its team, and the interface that a density implements.
//
// The program defines real, DIM, TEAM, IN_STEP and BLOCK, and before the sampler a
//
//   struct Density {
//     Density(const real* constants, const int* indices, real* scratch, real* workspace);
//     // The whole team calls this. Sets the gradient and, if asked, returns the log density.
//     double evaluate(const Vector& position, Vector& gradient, bool wants_value);
//   };
#pragma once
#include "runtime/team.cuh"

#if CLUSTER > 1
#include "runtime/cluster.cuh"
using Team = ClusterTeam;
#else
using Team = mw::Team<TEAM, IN_STEP>;
#endif
constexpr int OWNED = (DIM + TEAM - 1) / TEAM;

// Loops over the coordinates that this thread owns. Unrolled, the vectors stay in registers.
#define FOR_OWNED(r) MW_UNROLL_BY(OWNED <= 16 ? OWNED : 4) for (int r = 0; r < OWNED; ++r)

// Entries past DIM are zero.
#if STORED_VECTORS
#include "runtime/stored_vector.cuh"
#else
struct Vector {
  real values[OWNED];

  MW_INLINE real& operator[](int r) { return values[r]; }
  MW_INLINE const real& operator[](int r) const { return values[r]; }
  static MW_INLINE int coordinate(int r) { return r * TEAM + Team::lane(); }
  static MW_INLINE bool exists(int r) { return DIM % TEAM == 0 || r + 1 < OWNED || coordinate(r) < DIM; }

  // One pointer with constant offsets: indexing by coordinate() would keep an address for every entry.
  MW_INLINE void load(const real* from) {
    from += Team::lane();
    FOR_OWNED(r) values[r] = exists(r) ? from[r * TEAM] : real(0);
  }
  MW_INLINE void store(real* to) const {
    to += Team::lane();
    FOR_OWNED(r) if (exists(r)) to[r * TEAM] = values[r];
  }
  MW_INLINE void add(real factor, const Vector& other) { FOR_OWNED(r) values[r] += factor * other[r]; }
  // A stored vector needs a spare place, by number, to copy itself to.
  MW_INLINE Vector copy(int) const { return *this; }

  MW_INLINE real squared_norm() const {
    real sum = 0;
    MW_SIMD(reduction(+ : sum))
    FOR_OWNED(r) sum += values[r] * values[r];
    return Team::sum(sum);
  }
};
#endif
