// What follows a sweep: `merge` adds the blocks' statistics, `propose` estimates each component, and
// `advance` decides for each fit, takes the proposal and packs it for the next sweep.
#include "mixture/estimate.cuh"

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
  constexpr int LANES = MW_GPU ? 32 : 1, SHARES = MW_GPU ? 4 : 1;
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
#if MW_GPU
    __shared__ double sums[SHARES][LANES];
    sums[share][lane] = sum;
    __syncthreads();
    if (share == 0)
      for (int other = 1; other < SHARES; ++other) sum += sums[other][lane];
    __syncthreads();
#endif
    if (active && share == 0) a.statistics[entry] = a.add ? a.statistics[entry] + sum : sum;
  }
}

struct UpdateArgs {
  double* records;
  double* proposals;
  mixture::Control* controls;
  mixture::Control* snapshots;  // the controls as `propose` found them, with the sweep's log-likelihood
  double* previous;             // each fit's log-likelihood before that
  const double* statistics;     // null to take the parameters as they stand
  const double* floors;         // (fit, column), or null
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
  i64 max_iter;
  double tol;
  double reg_covar;
  double step_size;
};

namespace mixture {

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

MW_INLINE void estimate_covariance(const Statistics& statistics, int type, int k,
                                   const Component<double>& next) {
  const int dim = next.dim;
  FOR_TEAM(entry, next.matrix) {
    int i = type >= DIAG ? entry : entry / dim, j = type >= DIAG ? entry : entry % dim;
    if (j > i) continue;
    double covariance, uncentred;
    statistics.entry(type, k, i, j, covariance, uncentred);
    next.covariance()[entry] = covariance;
    if (type < DIAG) next.covariance()[j * dim + i] = covariance;
    if (i == j) next.centre()[i] = uncentred;
  }
}

// Writes a component's share of the panels that tile_densities.cuh describes. Padding stays zero.
MW_INLINE void pack(const UpdateArgs& a, i64 fit, int k, const Component<double>& now, double peak_offset) {
  const int dim = now.dim, block = int(a.block), group = int(a.group), blocks = (dim + block - 1) / block;
  const double *mean = now.mean(), *centre = now.centre(), *whitener = now.whitener();
  const real peak = real(now.peak() - peak_offset);
  real* panels = a.panels + fit * a.panel_stride;
  if (a.type >= DIAG) {
    panels += k / group * blocks * a.panel_size + k % group;
    FOR_TEAM(j, dim) {
      real* column = panels + j / block * a.panel_size + j % block * 3 * group;
      column[0] = real(centre[j]);
      column[group] = real(whitener[j]);
      column[2 * group] = real(whitener[j] * (centre[j] - mean[j]));
    }
    if (Team::lane() == 0) panels[(blocks - 1) * a.panel_size + 3 * group * block] = peak;
    return;
  }
  panels += k * (blocks * (blocks + 1) / 2) * a.panel_size;
  auto panel = [&](int down, int across) { return panels + (down * (down + 1) / 2 + across) * a.panel_size; };
  FOR_TEAM(entry, dim * dim) {
    int i = entry / dim, j = entry % dim;
    if (j <= i) panel(i / block, j / block)[j % block * block + i % block] = real(whitener[entry]);
  }
  FOR_TEAM(i, dim) {
    double bias = 0;
    for (int j = 0; j <= i; ++j) bias += whitener[i * dim + j] * (centre[j] - mean[j]);
    panel(i / block, 0)[block * block + block + i % block] = real(bias);
    for (int down = i / block; down < blocks; ++down)
      panel(down, i / block)[block * block + i % block] = real(centre[i]);
  }
  if (Team::lane() == 0) panel(blocks - 1, blocks - 1)[block * block + 2 * block] = peak;
}

MW_INLINE Status failure(int faults) {
  if (faults & NOT_SYMMETRIC) return ASYMMETRIC;
  if (FLOAT32) return IMPRECISE;
  return faults & NOT_FINITE ? OVERFLOWED : SINGULAR;
}

MW_INLINE void propose_component(const UpdateArgs& a, i64 index) {
  const int components = int(a.components), dim = int(a.dim), k = int(index % components);
  const i64 fit = index / components;
  const bool diagonal = a.type >= DIAG, given = !a.statistics, leader = k == 0 && Team::lane() == 0;
  Control control = a.controls[fit];
  if (leader) a.snapshots[fit] = control, a.previous[fit] = control.log_likelihood;
  if (!control.active()) return;

  const Component<double> now(a.records, index, dim, diagonal), next(a.proposals, index, dim, diagonal);
  const bool k_means = control.iteration < (given ? 0 : -1);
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
    moved = !statistics.empty(k);
    reshaped = !k_means && (moved || a.type == TIED);
  }

  const double weight = given || k_means ? now.weight() : moved ? statistics.count(k) : 0.0;
  FOR_TEAM(i, dim) {
    next.mean()[i] = moved ? now.centre()[i] + statistics.first(k, i) / statistics.count(k) : now.mean()[i];
    next.floored()[i] = now.floored()[i];
  }
  if (reshaped) {
    estimate_covariance(statistics, int(a.type), k, next);
  } else {
    FOR_TEAM(entry, now.matrix) next.covariance()[entry] = now.covariance()[entry];
    FOR_TEAM(i, dim) next.centre()[i] = now.covariance()[diagonal ? i : i * dim + i];
  }
  Team::sync();

  Pivots pivots{a.floors && reshaped ? a.floors + fit * dim : nullptr, a.reg_covar,
                given ? check_given(now, diagonal) : 0};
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
  const int faults = team_faults(pivots.faults);
  if (Team::lane() == 0) {
    next.weight() = weight;
    next.peak() = mw::log(weight) + log_determinant - 0.5 * dim * mw::LOG_2PI;
    next.faults() = faults;
  }
}

// Every team of a fit reaches the same decision from the snapshot; the first one records it.
MW_INLINE void advance_component(const UpdateArgs& a, i64 index) {
  const int components = int(a.components), dim = int(a.dim), k = int(index % components);
  const i64 fit = index / components;
  const bool diagonal = a.type >= DIAG, given = !a.statistics, leader = k == 0 && Team::lane() == 0;
  Control control = a.snapshots[fit];
  if (!control.active()) return;
  Control& result = a.controls[fit];
  const bool overflowed = !given && !mw::is_finite(control.log_likelihood);
  if (overflowed || (!given && control.status == CLOSING)) {
    control.status = DONE;
    if (leader && overflowed) result.status = failure(NOT_FINITE);
    if (leader && !overflowed) result = control;
    return;
  }

  int faults = 0;
  double highest = -mw::infinity<double>();
  FOR_TEAM(other, components) {
    const Component<double> proposal(a.proposals, fit * components + other, dim, diagonal);
    faults |= int(proposal.faults());
    highest = mw::max(highest, proposal.peak());
  }
  faults = team_faults(faults);
  highest = Team::maximum(highest);

  const Component<double> now(a.records, index, dim, diagonal), next(a.proposals, index, dim, diagonal);
  if ((faults & OFF_CENTRE) && !(faults & NOT_FINITE) && !control.recentred) {
    if (int(next.faults()) & OFF_CENTRE) FOR_TEAM(i, dim) now.centre()[i] = real(next.mean()[i]);
    if (leader) result.recentred = 1;
  } else if (faults & ~OFF_CENTRE) {
    if (leader) result.status = failure(faults);
    return;
  } else {
    FOR_TEAM(i, now.size()) now.record[i] = next.record[i];
    Team::sync();
    FOR_TEAM(i, dim) now.centre()[i] = real(now.mean()[i]);
    if (!given) {
      if (control.iteration < 0) control.log_likelihood = -mw::infinity<double>();
      else control.converged = mw::abs(control.log_likelihood - a.previous[fit]) < a.tol;
      control.iteration += 1;
    }
    control.status = control.converged || control.iteration >= a.max_iter ? CLOSING : RUNNING;
    control.recentred = 0;
    control.peak_offset = highest;
    if (leader) result = control;
  }
  Team::sync();
  pack(a, fit, k, now, control.peak_offset);
}

// A GPU team has one component. A CPU block has a stretch of them, so small fits stay on one core.
template <class Visit> MW_INLINE void own_components(const UpdateArgs& a, Visit visit) {
  const i64 total = a.fits * a.components, each = MW_GPU ? 1 : (total + Team::count() - 1) / Team::count();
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
