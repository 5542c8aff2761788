// The sweep for rows with missing cells, in float64. A team takes one row at a time.
//
// Given the observed cells, the missing ones are Gaussian under each component. Their conditional
// mean fills the row, and their conditional covariance joins the second moments (Ghahramani and
// Jordan 1994). Only a matrix as large as the number of missing cells is inverted.
#include "mixture/sweep.cuh"
#include "runtime/team.cuh"

namespace mixture {

using Team = mw::Team<MW_GPU ? 32 : 1>;

struct Row {
  int dim;
  int unknowns;  // the number of missing cells
  const stored* x;
  double *terms, *offsets, *whitened, *gradient;
  int *missing, *rank;  // the missing columns; each column's place among them, or -1
  double* conditional;  // their conditional covariance

  MW_INLINE Row(int dim, int components) : dim(dim) {
    terms = mw::shared_memory<double>();
    offsets = terms + components;
    whitened = offsets + dim;
    gradient = whitened + dim;
    missing = reinterpret_cast<int*>(gradient + dim);
    rank = missing + dim;
    conditional = gradient + 2 * dim;
  }

  MW_INLINE void load(const stored* cells) {
    x = cells;
    unknowns = 0;
    Team::sync();
    for (int j = 0; j < dim; ++j) {
      bool absent = x[j] != x[j];
      if (Team::lane() == 0) {
        rank[j] = absent ? unknowns : -1;
        if (absent) missing[unknowns] = j;
      }
      unknowns += absent;
    }
  }

  MW_INLINE void whiten(const double* whitener) {
    Team::sync();
    FOR_TEAM(i, dim) {
      double sum = DIAGONAL ? whitener[i] * offsets[i] : 0.0;
      if (!DIAGONAL)
        for (int j = 0; j <= i; ++j) sum += whitener[i * dim + j] * offsets[j];
      whitened[i] = sum;
    }
    Team::sync();
  }

  // Gauss-Jordan elimination in place. Returns the log-determinant of the matrix that it inverted.
  MW_INLINE double invert_conditional() {
    double log_determinant = 0;
    for (int p = 0; p < unknowns; ++p) {
      double pivot = conditional[p * unknowns + p];
      log_determinant += mw::log(pivot);
      Team::sync();
      FOR_TEAM(j, unknowns)
        conditional[p * unknowns + j] = (j == p ? 1.0 : conditional[p * unknowns + j]) / pivot;
      Team::sync();
      FOR_TEAM(i, unknowns) {
        if (i == p) continue;
        double factor = conditional[i * unknowns + p];
        conditional[i * unknowns + p] = 0;
        for (int j = 0; j < unknowns; ++j)
          conditional[i * unknowns + j] -= factor * conditional[p * unknowns + j];
      }
      Team::sync();
    }
    return log_determinant;
  }

  // Fills `offsets` (from the mean) and `conditional`. Returns the log term of the observed cells.
  MW_INLINE double condition(const Component<const double>& component) {
    const double* whitener = component.whitener();
    Team::sync();
    FOR_TEAM(j, dim) offsets[j] = rank[j] < 0 ? double(x[j]) - component.mean()[j] : 0.0;
    whiten(whitener);
    double log_determinant = 0;
    if (DIAGONAL) {
      FOR_TEAM(m, unknowns) log_determinant += 2 * mw::log(whitener[missing[m]]);
      log_determinant = Team::sum(log_determinant);
    } else {
      FOR_TEAM(entry, unknowns * unknowns) {
        int down = missing[entry / unknowns], across = missing[entry % unknowns];
        double sum = 0;
        for (int i = mw::max(down, across); i < dim; ++i)
          sum += whitener[i * dim + down] * whitener[i * dim + across];
        conditional[entry] = sum;
      }
      FOR_TEAM(m, unknowns) {
        double sum = 0;
        for (int i = missing[m]; i < dim; ++i) sum += whitener[i * dim + missing[m]] * whitened[i];
        gradient[m] = sum;
      }
      Team::sync();
      log_determinant = invert_conditional();
      FOR_TEAM(m, unknowns) {
        double sum = 0;
        for (int n = 0; n < unknowns; ++n) sum -= conditional[m * unknowns + n] * gradient[n];
        offsets[missing[m]] = sum;
      }
      whiten(whitener);
    }
    double squares = 0;
    FOR_TEAM(i, dim) squares += whitened[i] * whitened[i];
    return component.peak() + 0.5 * (unknowns * mw::LOG_2PI - log_determinant - Team::sum(squares));
  }

  // Follows `condition`. `partial` starts at this component's count.
  MW_INLINE void add_moments(const Component<const double>& component, double responsibility,
                             int components, double* partial) {
    const Moments moments{dim, DIAGONAL};
    FOR_TEAM(j, dim) offsets[j] += component.mean()[j] - component.centre()[j];
    Team::sync();
    if (Team::lane() == 0) partial[0] += responsibility;
    FOR_TEAM(i, dim) {
      partial[moments.first(i) * components] += responsibility * offsets[i];
      for (int j = DIAGONAL ? i : 0; j <= i; ++j) {
        double product = offsets[i] * offsets[j];
        if (rank[i] >= 0 && rank[j] >= 0)
          product += DIAGONAL ? 1 / (component.whitener()[i] * component.whitener()[i])
                              : conditional[rank[i] * unknowns + rank[j]];
        partial[moments.second(i, j) * components] += responsibility * product;
      }
    }
  }
};

}  // namespace mixture

MW_KERNEL(sweep, SweepArgs, 32) {
  using namespace mixture;
  const Chunk chunk = a.chunks[mw::block_index()];
  const Control& control = a.controls[chunk.fit];
  if (!control.active()) return;
  const int components = int(a.components), dim = int(a.dim);
  const int statistics = Moments{dim, DIAGONAL}.size() * components;
  double* partial = a.partials ? a.partials + mw::block_index() * (statistics + 1) : nullptr;
  if (partial) FOR_TEAM(i, statistics) partial[i] = 0;
  auto component = [&](int k) {
    return Component<const double>(a.records, chunk.fit * components + k, dim, DIAGONAL);
  };

  Row row(dim, components);
  double log_likelihood = 0;
  for (i64 index = chunk.first_row; index < chunk.first_row + chunk.rows; ++index) {
    row.load(a.x + index * dim);
    double largest = -mw::infinity<double>(), sum = 0;
    for (int k = 0; k < components; ++k) {
      double term = row.condition(component(k)) - control.peak_offset;
      if (Team::lane() == 0) row.terms[k] = term;
      largest = mw::max(largest, term);
    }
    Team::sync();
    if (!partial) {
      if (Team::lane() == 0) write_scores(a, index, row.terms, 1, control.peak_offset);
      continue;
    }
    FOR_TEAM(k, components) sum += mw::exp(row.terms[k] - largest);
    double log_density = largest + mw::log(Team::sum(sum));
    double weight = a.row_weights ? a.row_weights[index] : 1.0;
    log_likelihood += weight * log_density;
    for (int k = 0; k < components; ++k) {
      double responsibility = weight * mw::exp(row.terms[k] - log_density);
      if (responsibility < 1e-30) continue;
      row.condition(component(k));
      row.add_moments(component(k), responsibility, components, partial + k);
    }
  }
  if (partial && Team::lane() == 0) partial[statistics] = log_likelihood;
}
