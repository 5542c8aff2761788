// The metric as a change of coordinates: a position moves by A p, where the momentum p is standard
// normal and A = diag(scale) (I + U diag(stretch) U'), with orthonormal U. Samplers see only
// momenta and whitened gradients A' g, so they are the same for diagonal, low-rank and dense forms.
#pragma once
#include "runtime/vector.cuh"

struct Metric {
  static constexpr int GROUP = 4;  // directions reduced together; the host pads the rank to this
  Vector scale;
  const real* directions;  // (rank, DIM)
  const real* stretches;   // (rank)
  int rank;

  MW_INLINE void whiten(Vector& gradient) const {
    FOR_OWNED(r) gradient[r] *= scale[r];
    stretch(gradient);
  }

  MW_INLINE void drift(Vector& position, real step, const Vector& momentum) const {
    if (rank == 0) {
      FOR_OWNED(r) position[r] += step * scale[r] * momentum[r];
      return;
    }
    Vector velocity = momentum.copy(0);
    stretch(velocity);
    FOR_OWNED(r) position[r] += step * scale[r] * velocity[r];
  }

 private:
  MW_INLINE void stretch(Vector& v) const {
    MW_UNROLL_BY(1)
    for (int k = 0; k < rank; k += GROUP) {
      const real* u = directions + k * DIM + Team::lane();
      real s0 = 0, s1 = 0, s2 = 0, s3 = 0;
      MW_SIMD(reduction(+ : s0, s1, s2, s3))
      FOR_OWNED(r) if (Vector::exists(r)) {
        const real* at = u + r * TEAM;
        s0 += at[0] * v[r], s1 += at[DIM] * v[r], s2 += at[2 * DIM] * v[r], s3 += at[3 * DIM] * v[r];
      }
      real along[GROUP] = {s0, s1, s2, s3};
      Team::sum_each(along);
      MW_UNROLL
      for (int j = 0; j < GROUP; ++j) along[j] *= stretches[k + j];
      MW_SIMD()
      FOR_OWNED(r) if (Vector::exists(r)) {
        const real* at = u + r * TEAM;
        v[r] += at[0] * along[0] + at[DIM] * along[1] + at[2 * DIM] * along[2] + at[3 * DIM] * along[3];
      }
    }
  }
};
