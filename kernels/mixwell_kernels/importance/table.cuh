// A Gaussian mixture as the kernels read it (layout.py writes it). Rows are padded with zeros
// from DIM to PADDED values.
//
// A mean is split into its nearest `real` and a small remainder. Subtracting the first from a
// point is exact near the component, so large offsets cost no accuracy.
#pragma once
#include "importance/proposal_random.cuh"
#include "runtime/piece.cuh"

template <bool DENSE> struct Component {
  // A dense matrix is lower triangular and stored by columns; a diagonal one is a vector.
  static constexpr int MATRIX = DENSE ? PADDED * PADDED : PADDED;
  static constexpr int STRIDE = 4 + 3 * PADDED + 2 * MATRIX;
  const real* start;

  MW_INLINE Component(const real* table, int k) : start(table + i64(k) * STRIDE) {}
  MW_INLINE real log_peak() const { return start[0]; }  // relative to the mixture's highest
  MW_INLINE const real* mean() const { return start + 4; }
  MW_INLINE const real* remainder() const { return mean() + PADDED; }
  MW_INLINE const real* shift() const { return remainder() + PADDED; }  // -whitener * remainder
  MW_INLINE const real* whitener() const { return shift() + PADDED; }
  MW_INLINE const real* scale() const { return whitener() + MATRIX; }
};
