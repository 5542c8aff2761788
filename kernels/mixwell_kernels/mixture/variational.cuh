// Variational Bayesian mixtures (Bishop 2006, section 10.2; Blei and Jordan 2006), with the formulas of
// scikit-learn for each covariance type. A record holds a component's share of the rows as its weight, and its
// posterior's mean and covariance. The posterior's other parameters follow from those shares, and all that
// they add to a row's log term goes into the peak. So the sweeps are those of EM.
#pragma once
#include "compiler/ops/special.cuh"
#include "mixture/estimate.cuh"

namespace mixture {

// One fit's row of the table that prior.py writes.
struct Prior {
  struct Scalars { double rows; double is_process; double concentration; double mean_precision; double degrees; };
  Scalars scalars;
  const double *mean, *covariance;  // a spherical covariance is repeated as a diagonal one
  int dim, components, type;

  MW_INLINE Prior(const double* table, i64 fit, int dim, int components, int type)
      : dim(dim), components(components), type(type) {
    constexpr int SCALARS = sizeof(Scalars) / sizeof(double);
    const double* row = table + fit * (SCALARS + dim + (type >= DIAG ? dim : dim * dim));
    scalars = {row[0], row[1], row[2], row[3], row[4]};
    mean = row + SCALARS, covariance = mean + dim;
  }

  // The posterior's, for a component with this share of the rows.
  MW_INLINE double mean_precision(double share) const { return scalars.mean_precision + scalars.rows * share; }
  MW_INLINE double degrees(double share) const {
    return scalars.degrees + scalars.rows * (type == TIED ? 1.0 / components : share);
  }

  // Of the posterior's mean from the centre.
  MW_INLINE double offset(const Statistics& statistics, int k, int i) const {
    const double pull = scalars.mean_precision * (mean[i] - statistics.present(k).centre()[i]);
    return (scalars.rows * statistics.first(k, i) + pull) / mean_precision(statistics.count(k));
  }

  // As Statistics::entry.
  MW_INLINE void entry(const Statistics& statistics, int k, int i, int j, double& result, double& uncentred) const {
    double raw = 0, rest = 0;
    auto add = [&](int component, int down, int across) {
      const double *centre = statistics.present(component).centre(), share = statistics.count(component);
      raw += scalars.rows * statistics.second(component, down, across);
      rest += scalars.mean_precision * (mean[down] - centre[down]) * (mean[across] - centre[across]);
      rest -= mean_precision(share) * offset(statistics, component, down) * offset(statistics, component, across);
      if (down == across) rest += scalars.rows * share * statistics.reg_covar;
    };
    const int terms = type == TIED ? components : type == SPHERICAL ? dim : 1;
    for (int n = 0; n < terms; ++n) add(type == TIED ? n : k, type == SPHERICAL ? n : i, type == SPHERICAL ? n : j);
    const double own = covariance[type >= DIAG ? i : i * dim + j], divisor = degrees(statistics.count(k));
    result = (own + (raw + rest) / terms) / divisor;
    uncentred = (own + raw / terms) / divisor;
  }

  // The second parameter of the beta distribution of stick k.
  template <class Shares> MW_INLINE double later_sticks(Shares shares, int k) const {
    double later = 0;
    for (int other = components - 1; other > k; --other) later += shares(other);
    return scalars.concentration + scalars.rows * later;
  }

  // What takes the place of the log weight in component k's peak. `shares(j)` is that of any component.
  template <class Shares> MW_INLINE double expected_log_weight(Shares shares, int k) const {
    const double share = shares(k), freedom = degrees(share), rows = scalars.rows;
    double sum = 0;
    FOR_TEAM(i, dim) sum += 0.5 * (mw::digamma(0.5 * (freedom - i)) - mw::log(0.5 * freedom));
    if (scalars.is_process) {
      FOR_TEAM(stick, k + 1) {
        const double own = 1 + rows * shares(stick), later = later_sticks(shares, stick);
        sum += mw::digamma(stick == k ? own : later) - mw::digamma(own + later);
      }
    } else if (Team::lane() == 0) {
      sum += mw::digamma(scalars.concentration + rows * share) - mw::digamma(components * scalars.concentration + rows);
    }
    return Team::sum(sum) - 0.5 * dim / mean_precision(share);
  }

  // The lower bound for each row is the sweep's log-likelihood plus this, over all components. It has the
  // posterior's normalisers, less the rows' expected log terms, which turn the log-likelihood into an entropy.
  MW_INLINE double bound_term(const Statistics& statistics, int k, const Component<double>& next) const {
    const Component<const double> swept = statistics.present(k);
    const double share = statistics.count(k), freedom = degrees(share), rows = scalars.rows;
    const bool diagonal = type >= DIAG;
    double normalisers = 0, squares = 0;
    FOR_TEAM(i, dim) {
      const double* row = swept.whitener() + (diagonal ? 0 : i * dim);
      double shift = 0, first = 0;
      for (int j = diagonal ? i : 0; j <= i; ++j) {
        const double entry = real(row[j]);
        shift += row[j] * statistics.offset(k, j), first += entry * statistics.first(k, j);
        for (int l = diagonal ? i : 0; l <= j; ++l)
          squares += (l == j ? 1 : 2) * entry * double(real(row[l])) * statistics.second(k, j, l);
      }
      squares += shift * (share * shift - 2 * first);
      const double log_scale = mw::log(next.whitener()[diagonal ? i : i * dim + i]) - 0.5 * mw::log(0.5 * freedom);
      normalisers += freedom * log_scale + mw::lgamma(0.5 * (freedom - i));
    }
    double weights = mw::lgamma((scalars.is_process ? 1 : scalars.concentration) + rows * share);
    if (scalars.is_process) {
      const double later = later_sticks([&](int other) { return statistics.count(other); }, k);
      weights += mw::lgamma(later) - mw::lgamma(1 + rows * share + later);
    } else {
      weights -= mw::lgamma(components * scalars.concentration + rows) / components;
    }
    normalisers = Team::sum(normalisers) + weights - 0.5 * dim * mw::log(mean_precision(share));
    return normalisers / rows - (share > 0 ? share * swept.peak() : 0.0) + 0.5 * Team::sum(squares);
  }
};

}  // namespace mixture
