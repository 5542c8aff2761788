// The M-step of one component, in float64: statistics to a mean, a covariance and its whitener.
#pragma once
#include "mixture/layout.cuh"
#include "runtime/team.cuh"

namespace mixture {

using Team = mw::Team<TEAM>;

enum Fault { OFF_CENTRE = 1, ILL_CONDITIONED = 2, NOT_POSITIVE = 4, NOT_SYMMETRIC = 8, NOT_FINITE = 16 };
struct BitwiseOr {
  MW_INLINE int operator()(int x, int y) const { return x | y; }
};
MW_INLINE int team_faults(int faults) {
  int values[1] = {faults};
  Team::reduce(values, BitwiseOr{});
  return values[0];
}

constexpr bool FLOAT32 = sizeof(real) == 4;
constexpr double EMPTY_ROWS = 1e-12;
// A variance is a difference of sums, and loses as many digits as they exceed it by. Past the first
// ratio the sweep is repeated around the new mean; past the second it is repeated in float64.
constexpr double OFF_CENTRE_RATIO = FLOAT32 ? 64 : 1e5, FLOAT32_RATIO = 1e3;
constexpr double FLOAT32_LEAST = 1e-24, FLOAT32_MOST = 1e28;  // variances whose sums stay in range
constexpr double RELATIVE_FLOOR = 1e-10;                      // keeps a factor within float64's reach
constexpr double SHARPNESS = 1e8;                             // shrinks deviations until EM is k-means

// A fit's statistics per unit of weight. With step_size < 1 they are blended with those that the present
// parameters stand for, which is stepwise EM (Cappe and Moulines 2009).
struct Statistics {
  const double* sums;
  const double* records;
  Moments moments;
  int components;
  double total, step_size, reg_covar;

  MW_INLINE Component<const double> present(int k) const {
    return {records, k, moments.dim, moments.diagonal};
  }
  MW_INLINE double fresh(int moment, int k) const {
    return step_size / total * sums[moment * components + k];
  }
  MW_INLINE double kept(int k) const { return (1 - step_size) * present(k).weight(); }
  MW_INLINE double offset(int k, int i) const { return present(k).mean()[i] - present(k).centre()[i]; }

  MW_INLINE double count(int k) const { return fresh(moments.count(), k) + kept(k); }
  MW_INLINE bool empty(int k) const { return count(k) * total < EMPTY_ROWS; }
  MW_INLINE double first(int k, int i) const {
    return fresh(moments.first(i), k) + (step_size < 1 ? kept(k) * offset(k, i) : 0.0);
  }
  MW_INLINE double second(int k, int i, int j) const {
    double sum = fresh(moments.second(i, j), k);
    if (step_size == 1) return sum;
    double covariance = present(k).covariance()[moments.diagonal ? i : i * moments.dim + j];
    return sum + kept(k) * (covariance - (i == j ? reg_covar : 0.0) + offset(k, i) * offset(k, j));
  }

  // Entry (i, j <= i) of component k's covariance, and of its second moment around the centre.
  MW_INLINE void entry(int type, int k, int i, int j, double& covariance, double& uncentred) const {
    double divisor = type == TIED ? 1.0 : type == SPHERICAL ? count(k) * moments.dim : count(k);
    double raw = 0, shift = 0;
    auto add = [&](int component, int down, int across) {
      raw += second(component, down, across);
      shift += first(component, down) / count(component) * first(component, across);
    };
    if (type == TIED) {
      for (int other = 0; other < components; ++other)
        if (!empty(other)) add(other, i, j);
    } else if (type == SPHERICAL) {
      for (int column = 0; column < moments.dim; ++column) add(k, column, column);
    } else {
      add(k, i, j);
    }
    covariance = (raw - shift) / divisor + (i == j ? reg_covar : 0.0);
    uncentred = raw / divisor;
  }
};

// Checks the variance that column j has left, given the columns before it, and applies the floor.
struct Pivots {
  const double* floors;  // null when the user gave reg_covar
  double reg_covar;
  int faults;

  MW_INLINE double checked(int j, double pivot, double variance, double uncentred, bool& floored) {
    double floor = floors ? mw::max(floors[j], RELATIVE_FLOOR * variance) : 0.0;
    floored = floors ? pivot < floor : pivot < 2 * reg_covar;
    if (!mw::is_finite(pivot)) faults |= NOT_FINITE;
    pivot = mw::max(pivot, floor);
    if (uncentred > OFF_CENTRE_RATIO * mw::max(variance, floor)) faults |= OFF_CENTRE;
    if (FLOAT32 && (uncentred > FLOAT32_RATIO * pivot || pivot < FLOAT32_LEAST || variance > FLOAT32_MOST))
      faults |= ILL_CONDITIONED;
    if (pivot > 1e-15 * mw::abs(variance)) return pivot;
    faults |= NOT_POSITIVE;
    return 1;
  }
};

// Both factorisations take the uncentred variances in `centre`, and mark `floored` if asked to.
MW_INLINE void factor_diagonal(const Component<double>& next, Pivots& pivots, bool mark) {
  FOR_TEAM(j, next.dim) {
    bool floored;
    double& variance = next.covariance()[j];
    variance = pivots.checked(j, variance, variance, next.centre()[j], floored);
    next.whitener()[j] = 1 / mw::sqrt(variance);
    if (mark) next.floored()[j] = floored;
  }
}

// The Cholesky factor's transpose goes above the diagonal of `work`, and its inverse on and below.
MW_INLINE void factor_dense(const Component<double>& next, double* work, Pivots& pivots, bool mark) {
  const int dim = next.dim;
  double* covariance = next.covariance();
  FOR_TEAM(entry, dim * dim) work[entry] = covariance[entry];
  Team::sync();
  for (int j = 0; j < dim; ++j) {
    double variance = work[j * dim + j], explained = 0;
    for (int p = 0; p < j; ++p) explained += work[p * dim + j] * work[p * dim + j];
    bool floored;
    double pivot = pivots.checked(j, variance - explained, variance, next.centre()[j], floored);
    double inverse = 1 / mw::sqrt(pivot);
    for (int i = j + 1 + Team::lane(); i < dim; i += Team::size) {
      double sum = work[j * dim + i];
      for (int p = 0; p < j; ++p) sum -= work[p * dim + i] * work[p * dim + j];
      work[j * dim + i] = sum * inverse;
    }
    Team::sync();
    if (Team::lane() == 0) {
      work[j * dim + j] = inverse;
      if (mark) next.floored()[j] = floored;
      if (floored && pivots.floors) covariance[j * dim + j] = explained + pivot;
    }
  }
  Team::sync();
  FOR_TEAM(j, dim) {
    for (int i = j + 1; i < dim; ++i) {
      double sum = 0;
      for (int p = j; p < i; ++p) sum -= work[p * dim + i] * work[p * dim + j];
      work[i * dim + j] = sum * work[i * dim + i];
    }
  }
  Team::sync();
  if (work != next.whitener()) FOR_TEAM(entry, dim * dim) next.whitener()[entry] = work[entry];
}

}  // namespace mixture
