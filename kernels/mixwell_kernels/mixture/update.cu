// What follows a sweep: `merge` adds the blocks' statistics, `propose` estimates each component, and
// `advance` decides for each fit, takes the proposal and packs it for the next sweep.
#include "mixture/estimate.cuh"
#include "mixture/pack.cuh"
#include "mixture/variational.cuh"

struct MergeArgs {
  const double* partials;
  const i64* first_chunks;  // of each fit, and one past the last
  const mixture::Control* controls;
  double* statistics;
  i64 fits;
  i64 size;
  i64 width;
  i64 add;  // to what is there, from other rows
};

// A block takes `width` neighbouring statistics, of one fit or several. On the GPU each of its warps
// adds a fixed share of the chunks.
MW_KERNEL(merge, MergeArgs, 128) {
#if MW_GPU
  constexpr int LANES = 32, SHARES = 4;
  const int lane = mw::thread_index() % LANES, share = mw::thread_index() / LANES;
  for (i64 i = lane; i < a.width; i += LANES) {
    const i64 entry = mw::block_index() * a.width + i, fit = entry / a.size;
    const bool active = fit < a.fits && a.controls[fit].active();
    double sum = 0;
    if (active) {
      MW_UNROLL_BY(8)
      for (i64 chunk = a.first_chunks[fit] + share; chunk < a.first_chunks[fit + 1]; chunk += SHARES)
        sum += a.partials[chunk * a.size + entry % a.size];
    }
    __shared__ double sums[SHARES][LANES];
    sums[share][lane] = sum;
    __syncthreads();
    if (share == 0)
      for (int other = 1; other < SHARES; ++other) sum += sums[other][lane];
    __syncthreads();
    if (active && share == 0) a.statistics[entry] = a.add ? a.statistics[entry] + sum : sum;
  }
#else
  const i64 size = a.size, begin = mw::block_index() * a.width, end = mw::min(begin + a.width, a.fits * size);
  for (i64 fit = begin / size; fit * size < end; ++fit) {
    if (!a.controls[fit].active()) continue;
    const i64 low = mw::max<i64>(begin - fit * size, 0), high = mw::min(end - fit * size, size);
    double* sums = a.statistics + fit * size;
    if (!a.add)
      for (i64 i = low; i < high; ++i) sums[i] = 0;
    for (i64 chunk = a.first_chunks[fit]; chunk < a.first_chunks[fit + 1]; ++chunk) {
      const double* partial = a.partials + chunk * size;
      for (i64 i = low; i < high; ++i) sums[i] += partial[i];
    }
  }
#endif
}

struct UpdateArgs {
  double* records;
  double* proposals;            // the M-step's results
  double* last_proposals;       // these two are null unless `accelerated`
  double* extrapolations;
  mixture::Control* controls;
  mixture::Control* snapshots;  // the controls as `propose` found them, with the sweep's log-likelihood
  double* previous;             // each fit's log-likelihood before that
  const double* statistics;     // null to take the parameters as they stand
  const double* floors;         // (fit, column), or null
  const double* priors;         // a row for each fit, if VARIATIONAL
  real* panels;
  i64 fits;
  i64 components;
  i64 dim;
  i64 type;                     // a CovarianceType
  i64 block;                    // the shape of a panel
  i64 group;
  i64 panel_size;
  i64 panel_stride;
  i64 shared_work;              // whether shared memory has a matrix for each team
  i64 stretch;                  // the components of one CPU block
  i64 closes;
  i64 accelerated;
  i64 max_iter;
  double tol;
  double reg_covar;
  double step_size;
};

namespace mixture {

constexpr double MOST_PEAK_CHANGE = 0.7;

// Sweeps round each peak. To first order that moves the log-likelihood by the rounding times the
// component's count, which would otherwise be enough to pass for convergence.
MW_INLINE double mean_log_likelihood(const Statistics& statistics, double peak_offset) {
  double correction = 0;
  FOR_TEAM(k, statistics.components) {
    double peak = statistics.present(k).peak() - peak_offset;
    if (mw::is_finite(peak)) correction += statistics.sums[k] * (peak - double(real(peak)));
  }
  double sum = statistics.sums[statistics.moments.size() * statistics.components] + Team::sum(correction);
  return sum / statistics.total + peak_offset;
}

MW_INLINE int check_given(const Component<double>& given, bool diagonal) {
  int faults = given.weight() >= 0 ? 0 : NOT_FINITE;
  const int dim = given.dim;
  const double* covariance = given.covariance();
  FOR_TEAM(i, dim) if (!mw::is_finite(given.mean()[i])) faults |= NOT_FINITE;
  if (diagonal) return faults;
  FOR_TEAM(entry, dim * dim) {
    int i = entry / dim, j = entry % dim;
    double skew = covariance[entry] - covariance[j * dim + i];
    double scale = mw::sqrt(mw::abs(covariance[i * dim + i])) * mw::sqrt(mw::abs(covariance[j * dim + j]));
    if (!mw::is_finite(skew)) faults |= NOT_FINITE;
    else if (mw::abs(skew) > 1e-5 * scale) faults |= NOT_SYMMETRIC;
  }
  return faults;
}

template <class Entry> MW_INLINE void fill_covariance(const Component<double>& next, bool diagonal, Entry estimate) {
  const int dim = next.dim;
  FOR_TEAM(entry, next.matrix) {
    int i = diagonal ? entry : entry / dim, j = diagonal ? entry : entry % dim;
    if (j > i) continue;
    double covariance, uncentred;
    estimate(i, j, covariance, uncentred);
    next.covariance()[entry] = covariance;
    if (!diagonal) next.covariance()[j * dim + i] = covariance;
    if (i == j) next.centre()[i] = uncentred;
  }
}

MW_INLINE Status failure(int faults) {
  if (faults & NOT_SYMMETRIC) return ASYMMETRIC;
  if (FLOAT32) return IMPRECISE;
  return faults & NOT_FINITE ? OVERFLOWED : SINGULAR;
}

MW_INLINE Prior prior_of(const UpdateArgs& a, i64 fit) {
  return {a.priors, fit, int(a.dim), int(a.components), int(a.type)};
}

// Completes a component from its mean and covariance. `shares(j)` is the weight of any of its fit's.
template <class Shares>
MW_INLINE void factor(const UpdateArgs& a, i64 index, const Component<double>& next, Shares shares, int faults,
                      bool reshaped, bool k_means) {
  const int dim = next.dim, k = int(index % a.components);
  const i64 fit = index / a.components;
  const bool diagonal = a.type >= DIAG;
  Team::sync();
  Pivots pivots{a.floors && reshaped ? a.floors + fit * dim : nullptr, a.reg_covar, faults};
  if (diagonal) {
    factor_diagonal(next, pivots, reshaped);
  } else {
    double* work =
        a.shared_work ? mw::shared_memory<double>() + Team::index_in_block() * dim * dim : next.whitener();
    factor_dense(next, work, pivots, reshaped);
  }
  Team::sync();

  // The determinant is that of the whitener as sweeps will round it, so the density stays normalised.
  double log_determinant = 0;
  FOR_TEAM(i, dim) {
    double& entry = next.whitener()[diagonal ? i : i * dim + i];
    if (k_means) entry *= SHARPNESS;
    log_determinant += mw::log(double(real(entry)));
  }
  log_determinant = Team::sum(log_determinant);
  faults = team_faults(pivots.faults);
  const double weight = shares(k);
  const double log_weight = VARIATIONAL && !k_means ? prior_of(a, fit).expected_log_weight(shares, k) : mw::log(weight);
  if (Team::lane() == 0) {
    next.weight() = weight;
    next.peak() = log_weight + log_determinant - 0.5 * dim * mw::LOG_2PI;
    next.faults() = faults;
  }
  Team::sync();
}

// Nesterov's momentum, with restarts (O'Donoghue and Candes 2015): the M-step's result, pushed further along
// the way that it has come from the last one's. It is faulty if it changes a component's weight or volume much,
// so that it does not hasten a collapse.
template <class Shares>
MW_INLINE void extrapolate(const UpdateArgs& a, i64 index, Shares shares, double steps) {
  const int dim = int(a.dim), k = int(index % a.components);
  const bool diagonal = a.type >= DIAG;
  const Component<double> next(a.proposals, index, dim, diagonal), last(a.last_proposals, index, dim, diagonal);
  const Component<double> ahead(a.extrapolations, index, dim, diagonal);
  auto pushed = [&](double now, double before) { return now + steps / (steps + 3) * (now - before); };
  auto pushed_shares = [&](int other) {
    const double before = Component<double>(a.last_proposals, index - k + other, dim, diagonal).weight();
    return mw::max(pushed(shares(other), before), 0.0);
  };
  FOR_TEAM(entry, next.matrix) ahead.covariance()[entry] = pushed(next.covariance()[entry], last.covariance()[entry]);
  FOR_TEAM(i, dim) ahead.mean()[i] = pushed(next.mean()[i], last.mean()[i]), ahead.centre()[i] = 0;
  factor(a, index, ahead, pushed_shares, 0, true, false);
  const bool too_far = !(mw::abs(ahead.peak() - next.peak()) < MOST_PEAK_CHANGE) || pushed(shares(k), last.weight()) < -1e-12;
  if (Team::lane() == 0 && too_far && next.weight() + last.weight() > 0) ahead.faults() = NOT_POSITIVE;
}

MW_INLINE void propose_component(const UpdateArgs& a, i64 index) {
  const int components = int(a.components), dim = int(a.dim), k = int(index % components);
  const i64 fit = index / components;
  const bool diagonal = a.type >= DIAG, given = !a.statistics, leader = k == 0 && Team::lane() == 0;
  Control control = a.controls[fit];
  if (leader) a.snapshots[fit] = control, a.previous[fit] = control.log_likelihood;
  if (!control.active()) return;

  const Component<double> now(a.records, index, dim, diagonal), next(a.proposals, index, dim, diagonal);
  const bool k_means = control.iteration < (given ? 0 : -1), variational = VARIATIONAL && !given && !k_means;
  const double* fit_records = now.record - k * now.size();
  Statistics statistics{nullptr, fit_records, {dim, diagonal}, components, 0, a.step_size, a.reg_covar};
  bool moved = false, reshaped = false;
  if (!given) {
    statistics.sums = a.statistics + fit * (statistics.moments.size() * components + 1);
    FOR_TEAM(other, components) statistics.total += statistics.sums[other];
    statistics.total = Team::sum(statistics.total);
    if (k == 0) {
      double log_likelihood = mean_log_likelihood(statistics, control.peak_offset);
      if (leader) a.snapshots[fit].log_likelihood = log_likelihood;
    }
    if (control.status == CLOSING) return;
    moved = variational || !statistics.empty(k);
    reshaped = !k_means && (moved || a.type == TIED);
  }

  FOR_TEAM(i, dim) {
    if (variational) next.mean()[i] = now.centre()[i] + prior_of(a, fit).offset(statistics, k, i);
    else next.mean()[i] = moved ? now.centre()[i] + statistics.first(k, i) / statistics.count(k) : now.mean()[i];
    next.floored()[i] = now.floored()[i];
  }
  if (reshaped) {
    fill_covariance(next, diagonal, [&](int i, int j, double& covariance, double& uncentred) {
      if (VARIATIONAL) prior_of(a, fit).entry(statistics, k, i, j, covariance, uncentred);
      else statistics.entry(int(a.type), k, i, j, covariance, uncentred);
    });
  } else {
    FOR_TEAM(entry, now.matrix) next.covariance()[entry] = now.covariance()[entry];
    FOR_TEAM(i, dim) next.centre()[i] = now.covariance()[diagonal ? i : i * dim + i];
  }
  auto shares = [&](int other) {
    if (given || k_means) return statistics.present(other).weight();
    return statistics.empty(other) ? 0.0 : statistics.count(other);
  };
  factor(a, index, next, shares, given ? check_given(now, diagonal) : 0, reshaped, k_means);
  if (variational) {
    const double term = prior_of(a, fit).bound_term(statistics, k, next);
    if (Team::lane() == 0) next.bound() = term;
  }
  if (a.accelerated && !given && control.momentum_steps) extrapolate(a, index, shares, control.momentum_steps);
}

// What is known of one fit's candidates for its next parameters.
struct Survey {
  int faults = 0;
  double highest_peak = -mw::infinity<double>(), bound = 0;

  MW_INLINE Survey(const UpdateArgs& a, double* records, i64 fit) {
    FOR_TEAM(k, int(a.components)) {
      const Component<double> component(records, fit * a.components + k, int(a.dim), a.type >= DIAG);
      faults |= int(component.faults());
      highest_peak = mw::max(highest_peak, component.peak());
      if (VARIATIONAL) bound += component.bound();
    }
    faults = team_faults(faults), highest_peak = Team::maximum(highest_peak);
    if (VARIATIONAL) bound = Team::sum(bound);
  }
};

// Every team of a fit reaches the same decision from the snapshot; the first one records it.
MW_INLINE void advance_component(const UpdateArgs& a, i64 index) {
  const int components = int(a.components), dim = int(a.dim), k = int(index % components);
  const i64 fit = index / components;
  const bool diagonal = a.type >= DIAG, given = !a.statistics, leader = k == 0 && Team::lane() == 0;
  Control control = a.snapshots[fit];
  if (!control.active()) return;
  Control& result = a.controls[fit];
  const bool extrapolated = !given && control.momentum_steps > 1;
  const bool overflowed = !given && !extrapolated && !mw::is_finite(control.log_likelihood);
  if (overflowed || (!given && control.status == CLOSING)) {
    control.status = DONE;
    if (leader && overflowed) result.status = failure(NOT_FINITE);
    if (leader && !overflowed) result = control;
    return;
  }

  const Survey proposed(a, a.proposals, fit);
  const int faults = proposed.faults;
  if (VARIATIONAL && !given) control.log_likelihood += proposed.bound;
  const double gain = control.log_likelihood - a.previous[fit];
  const bool overshot = extrapolated && (!(gain >= 0) || (faults & ~OFF_CENTRE));
  const Component<double> now(a.records, index, dim, diagonal), next(a.proposals, index, dim, diagonal);
  if (!overshot && (faults & OFF_CENTRE) && !(faults & NOT_FINITE) && !control.recentred) {
    if (int(next.faults()) & OFF_CENTRE) FOR_TEAM(i, dim) now.centre()[i] = real(next.mean()[i]);
    if (leader) result.recentred = 1;
  } else if (!overshot && (faults & ~OFF_CENTRE)) {
    if (leader) result.status = failure(faults);
    return;
  } else {
    // Only a plain step of EM can show convergence, and a fit always ends on one.
    const bool settled = mw::abs(gain) < a.tol, in_em = !given && control.iteration >= 0;
    if (in_em) control.converged = settled && !extrapolated;
    if (!given) control.iteration += 1;
    if (!given && !in_em) control.log_likelihood = -mw::infinity<double>();
    const bool ends = control.converged || control.iteration >= a.max_iter;
    const bool pushes = in_em && a.accelerated && control.momentum_steps && !settled && !overshot && !ends &&
                        !Survey(a, a.extrapolations, fit).faults;
    double* chosen = overshot ? a.last_proposals : pushes ? a.extrapolations : a.proposals;
    FOR_TEAM(i, now.size()) {
      now.record[i] = chosen[index * now.size() + i];
      if (a.accelerated && !overshot) a.last_proposals[index * now.size() + i] = next.record[i];
    }
    Team::sync();
    FOR_TEAM(i, dim) now.centre()[i] = real(now.mean()[i]);
    if (overshot) control.log_likelihood = a.previous[fit];
    else control.peak_offset = proposed.highest_peak;
    control.momentum_steps = pushes ? control.momentum_steps + 1 : in_em;
    // A variational fit's bound is that of its newest parameters, so it needs no closing sweep.
    control.status = !ends ? RUNNING : a.closes && !VARIATIONAL ? CLOSING : DONE;
    control.recentred = 0;
    if (leader) result = control;
  }
  Team::sync();
  pack(a, fit, k, now, control.peak_offset);
}

// A GPU team has one component. A CPU block has a stretch of them, so small fits stay on one core.
template <class Visit> MW_INLINE void own_components(const UpdateArgs& a, Visit visit) {
  const i64 total = a.fits * a.components, each = MW_GPU ? 1 : a.stretch;
  for (i64 i = 0; i < each && Team::index() * each + i < total; ++i) visit(Team::index() * each + i);
}

}  // namespace mixture

MW_KERNEL(propose, UpdateArgs, 128) {
  mixture::own_components(a, [&](i64 index) { mixture::propose_component(a, index); });
}

MW_KERNEL(advance, UpdateArgs, 128) {
  mixture::own_components(a, [&](i64 index) { mixture::advance_component(a, index); });
}

// Packs records that were advanced elsewhere, and changes nothing in them.
MW_KERNEL(repack, UpdateArgs, 128) {
  mixture::own_components(a, [&](i64 index) {
    const i64 fit = index / a.components;
    const mixture::Component<double> now(a.records, index, int(a.dim), a.type >= mixture::DIAG);
    mixture::pack(a, fit, int(index % a.components), now, a.controls[fit].peak_offset);
  });
}
