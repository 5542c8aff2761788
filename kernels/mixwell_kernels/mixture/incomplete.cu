// The sweep for rows with missing cells, in float64. A team takes one row at a time.
//
// Given the observed cells, the missing ones are Gaussian under each component. Their conditional
// mean fills the row, and their conditional covariance joins the second moments (Ghahramani and
// Jordan 1994). Only a matrix as large as the number of missing cells is inverted.
#include "mixture/sweep.cuh"
#include "runtime/team.cuh"

namespace mixture {

using Team = mw::Team<MW_GPU ? 32 : 1>;
#define FOR_TEAM(i, n) for (int i = Team::lane(); i < (n); i += Team::size)

struct Row {
  int dim, gaps;
  const stored* x;
  double *terms, *offsets, *whitened, *pull;
  int *missing, *rank;  // the missing columns; each column's place among them, or -1
  double* conditional;  // gaps by gaps

  MW_INLINE Row(int dim, int components) : dim(dim) {
    terms = mw::shared_memory<double>();
    offsets = terms + components;
    whitened = offsets + dim;
    pull = whitened + dim;
    missing = reinterpret_cast<int*>(pull + dim);
    rank = missing + dim;
    conditional = pull + 2 * dim;
  }

  MW_INLINE void load(const stored* cells) {
    x = cells;
    gaps = 0;
    Team::sync();
    for (int j = 0; j < dim; ++j) {
      bool absent = x[j] != x[j];
      if (Team::lane() == 0) {
        rank[j] = absent ? gaps : -1;
        if (absent) missing[gaps] = j;
      }
      gaps += absent;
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
    for (int p = 0; p < gaps; ++p) {
      double pivot = conditional[p * gaps + p];
      log_determinant += mw::log(pivot);
      Team::sync();
      FOR_TEAM(j, gaps) conditional[p * gaps + j] = (j == p ? 1.0 : conditional[p * gaps + j]) / pivot;
      Team::sync();
      FOR_TEAM(i, gaps) {
        if (i == p) continue;
        double factor = conditional[i * gaps + p];
        conditional[i * gaps + p] = 0;
        for (int j = 0; j < gaps; ++j) conditional[i * gaps + j] -= factor * conditional[p * gaps + j];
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
      FOR_TEAM(m, gaps) log_determinant += 2 * mw::log(whitener[missing[m]]);
      log_determinant = Team::sum(log_determinant);
    } else {
      FOR_TEAM(entry, gaps * gaps) {
        int down = missing[entry / gaps], across = missing[entry % gaps];
        double sum = 0;
        for (int i = mw::max(down, across); i < dim; ++i)
          sum += whitener[i * dim + down] * whitener[i * dim + across];
        conditional[entry] = sum;
      }
      FOR_TEAM(m, gaps) {
        double sum = 0;
        for (int i = missing[m]; i < dim; ++i) sum += whitener[i * dim + missing[m]] * whitened[i];
        pull[m] = sum;
      }
      Team::sync();
      log_determinant = invert_conditional();
      FOR_TEAM(m, gaps) {
        double sum = 0;
        for (int n = 0; n < gaps; ++n) sum -= conditional[m * gaps + n] * pull[n];
        offsets[missing[m]] = sum;
      }
      whiten(whitener);
    }
    double squares = 0;
    FOR_TEAM(i, dim) squares += whitened[i] * whitened[i];
    return component.peak() + 0.5 * (gaps * mw::LOG_2PI - log_determinant - Team::sum(squares));
  }

  // Follows `condition`. `partial` starts at this component's count.
  MW_INLINE void add_moments(const Component<const double>& component, double share, int components,
                             double* partial) {
    const Moments moments{dim, DIAGONAL};
    FOR_TEAM(j, dim) offsets[j] += component.mean()[j] - component.centre()[j];
    Team::sync();
    if (Team::lane() == 0) partial[0] += share;
    FOR_TEAM(i, dim) {
      partial[moments.first(i) * components] += share * offsets[i];
      for (int j = DIAGONAL ? i : 0; j <= i; ++j) {
        double product = offsets[i] * offsets[j];
        if (rank[i] >= 0 && rank[j] >= 0)
          product += DIAGONAL ? 1 / (component.whitener()[i] * component.whitener()[i])
                              : conditional[rank[i] * gaps + rank[j]];
        partial[moments.second(i, j) * components] += share * product;
      }
    }
  }
};

}  // namespace mixture

MW_KERNEL(sweep, SweepArgs, 32) {
  using namespace mixture;
  const Chunk chunk = own_chunk(a);
  const Control& control = control_of(a, chunk);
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
      double share = weight * mw::exp(row.terms[k] - log_density);
      if (share < 1e-30) continue;
      row.condition(component(k));
      row.add_moments(component(k), share, components, partial + k);
    }
  }
  if (partial && Team::lane() == 0) partial[statistics] = log_likelihood;
}
