// Where fits begin: each column's mean and spread, and k-means++ (Arthur and Vassilvitskii 2007).
#include "mixture/layout.cuh"
#include "runtime/philox.cuh"
#include "runtime/team.cuh"

using Team = mw::Team<MW_GPU ? 128 : 1>;

// Where a data set lies in `x`.
struct Extent { i64 first_row; i64 rows; };

struct ColumnArgs {
  const stored* x;
  const double* row_weights;
  const Extent* extents;
  double* means;       // (data set, column); NaN if no cell is observed
  double* deviations;  // exactly 0 for a constant column
  i64 dim;
};

MW_KERNEL(describe_columns, ColumnArgs, 128) {
  const i64 set = mw::block_index() / a.dim, column = mw::block_index() % a.dim;
  const i64 first = a.extents[set].first_row, end = first + a.extents[set].rows;
  auto each_observed = [&](auto visit) {
    for (i64 row = first + Team::lane(); row < end; row += Team::size) {
      double value = a.x[row * a.dim + column];
      if (value == value) visit(value, a.row_weights ? a.row_weights[row] : 1.0);
    }
  };
  double top = -mw::infinity<double>();
  each_observed([&](double value, double) { top = mw::max(top, value); });
  top = Team::maximum(top);
  enum { WEIGHT, OFFSET };
  double sums[2] = {}, squares = 0;
  each_observed([&](double value, double weight) {
    sums[WEIGHT] += weight, sums[OFFSET] += weight * (value - top);
  });
  Team::sum_each(sums);
  const double mean = top + sums[OFFSET] / sums[WEIGHT];
  each_observed([&](double value, double weight) { squares += weight * (value - mean) * (value - mean); });
  squares = Team::sum(squares);
  if (Team::lane() != 0) return;
  a.means[mw::block_index()] = mean;
  a.deviations[mw::block_index()] = mw::sqrt(squares / sums[WEIGHT]);
}

// `trials` candidates are drawn for each centre, and the one that leaves rows nearest is kept.
struct Start { i64 set; i64 number; i64 trials; };
constexpr int MAX_TRIALS = 8;

struct SeedArgs {
  const stored* x;
  const double* row_weights;
  const Extent* extents;
  const double* means;           // (data set, column): they stand in for missing cells
  const double* inverse_scales;  // (fit, column)
  const Start* starts;           // one for each fit
  float* nearest;                // (fit, row): the squared distance to the nearest centre so far
  double* records;
  i64 nearest_stride;
  i64 components;
  i64 dim;
  i64 diagonal;
  u64 seed;
};

// One team seeds one fit. Each member owns a stretch of rows, and rows are drawn by inverting the
// running total in row order, so a row of weight 2 is chosen exactly when one of two copies would be.
MW_KERNEL(seed_centres, SeedArgs, 128) {
  const Start start = a.starts[mw::block_index()];
  const i64 fit = mw::block_index(), set = start.set;
  const int dim = int(a.dim), lane = Team::lane(), rows = int(a.extents[set].rows);
  const stored* x = a.x + a.extents[set].first_row * dim;
  const double* row_weights = a.row_weights ? a.row_weights + a.extents[set].first_row : nullptr;
  const double *means = a.means + set * dim, *inverse_scales = a.inverse_scales + fit * dim;
  float* nearest = a.nearest + fit * a.nearest_stride;
  double* masses = mw::shared_memory<double>();
  int* candidates = reinterpret_cast<int*>(masses + Team::size);

  const int stretch = (rows + Team::size - 1) / Team::size;
  const int begin = mw::min(lane * stretch, rows), end = mw::min(begin + stretch, rows);
  auto weight = [&](int row) { return row_weights ? row_weights[row] : 1.0; };
  auto cell = [&](int row, int j) {
    double value = x[i64(row) * dim + j];
    return value == value ? value : means[j];
  };
  auto distance = [&](int row, int centre) {
    double sum = 0;
    for (int j = 0; j < dim; ++j) {
      double offset = (cell(row, j) - cell(centre, j)) * inverse_scales[j];
      sum += offset * offset;
    }
    return float(mw::min(sum, 1e37));
  };

  FOR_TEAM(row, rows) nearest[row] = 1;
  for (int k = 0; k < a.components; ++k) {
    Team::sync();
    double mass = 0, before = 0, total = 0;
    for (int row = begin; row < end; ++row) mass += weight(row) * nearest[row];
    masses[lane] = mass;
    Team::sync();
    for (int member = 0; member < Team::size; ++member) {
      if (member == lane) before = total;
      total += masses[member];
    }
    const mixture::Component<double> component(a.records, fit * a.components + k, dim, a.diagonal);
    if (lane == 0) component.weight() = total > 0 ? 1.0 / a.components : 0.0;
    if (!(total > 0)) {  // every distinct row is a centre already: this component is empty
      FOR_TEAM(j, dim) component.mean()[j] = means[j];
      continue;
    }

    const int trials = k == 0 ? 1 : mw::min(int(start.trials), MAX_TRIALS);
    const mw::Random random{a.seed, mw::Purpose::mixture_start, u64(start.number), u32(k)};
    for (int trial = 0; trial < trials; ++trial) {
      double target = total * mw::to_uniform<double>(random.bits(trial).word[0]);
      if (target < before || target >= before + mass) continue;
      double running = before;
      for (int row = begin; row < end && running <= target; ++row) {
        if (nearest[row] > 0) candidates[trial] = row;
        running += weight(row) * nearest[row];
      }
    }
    Team::sync();

    int chosen = candidates[0];
    double least = mw::infinity<double>();
    for (int trial = 0; trial < trials && trials > 1; ++trial) {
      double potential = 0;
      FOR_TEAM(row, rows) potential += weight(row) * mw::min(nearest[row], distance(row, candidates[trial]));
      potential = Team::sum(potential);
      if (potential < least) least = potential, chosen = candidates[trial];
    }
    FOR_TEAM(row, rows) {
      float found = distance(row, chosen);
      nearest[row] = k == 0 ? found : mw::min(nearest[row], found);
    }
    FOR_TEAM(j, dim) component.mean()[j] = cell(chosen, j);
  }
}
