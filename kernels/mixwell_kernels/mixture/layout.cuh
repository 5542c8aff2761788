// How fits, components and sufficient statistics lie in memory. layout.py is Python's view of this file.
#pragma once
#include "runtime/loops.cuh"
#include "runtime/math.cuh"

namespace mixture {

enum CovarianceType { FULL, TIED, DIAG, SPHERICAL };

enum Status {
  RUNNING,
  CLOSING,    // the parameters are final; one more sweep measures their likelihood
  DONE,
  IMPRECISE,  // waits to go on in float64
  SINGULAR,
  ASYMMETRIC,
  OVERFLOWED,
};

// One fit's progress. All fields are doubles, so that it is one row of a tensor.
struct Control {
  double status;
  double iteration;       // below zero, it counts the k-means steps that come before EM
  double converged;
  double recentred;       // this iteration is being repeated around better centres
  double log_likelihood;  // per row, of the parameters that the last sweep read; or a variational fit's bound
  double peak_offset;     // taken off every log density, so that the rest is small in any units
  double momentum_steps;  // since the last restart. Above 1, the parameters are extrapolated.

  MW_INLINE bool active() const { return status == RUNNING || status == CLOSING; }
};

// One component's record. Tied and spherical covariances are repeated as full and diagonal ones.
template <class T> struct Component {
  enum { WEIGHT, PEAK, FAULTS, BOUND, SCALARS };
  T* record;
  int dim, matrix;  // matrix is dim if diagonal, else dim * dim

  MW_INLINE Component(T* records, i64 index, int dim, bool diagonal)
      : dim(dim), matrix(diagonal ? dim : dim * dim) {
    record = records + index * size();
  }
  MW_INLINE int size() const { return SCALARS + 3 * dim + 2 * matrix; }
  MW_INLINE T& weight() const { return record[WEIGHT]; }
  MW_INLINE T& peak() const { return record[PEAK]; }  // log weight + log density at the mean
  MW_INLINE T& faults() const { return record[FAULTS]; }
  MW_INLINE T& bound() const { return record[BOUND]; }  // its part of a variational fit's lower bound
  MW_INLINE T* mean() const { return record + SCALARS; }
  // Sweeps subtract this first, so they only ever round small numbers. It is exact in their precision.
  MW_INLINE T* centre() const { return mean() + dim; }
  MW_INLINE T* floored() const { return centre() + dim; }  // 1 where the data left a column no variance
  MW_INLINE T* covariance() const { return floored() + dim; }
  // The inverse of the Cholesky factor, in the lower triangle; or 1 / sd if diagonal.
  MW_INLINE T* whitener() const { return covariance() + matrix; }
};

// Sufficient statistics are (moment, component), then the log-likelihood. Moments are taken around
// each component's centre, so the statistics of two sets of rows simply add.
struct Moments {
  int dim;
  bool diagonal;

  MW_INLINE int count() const { return 0; }
  MW_INLINE int first(int i) const { return 1 + i; }
  MW_INLINE int second(int i, int j) const {  // j <= i
    return 1 + dim + (diagonal ? i : i * (i + 1) / 2 + j);
  }
  MW_INLINE int size() const { return second(dim - 1, dim - 1) + 1; }
};

// Rows that one block sweeps for one fit.
struct Chunk { i64 fit; i64 first_row; i64 rows; };

}  // namespace mixture
