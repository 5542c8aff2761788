// Where fits begin: each column's mean and spread, and k-means++ (Arthur and Vassilvitskii 2007).
#include "mixture/layout.cuh"
#include "runtime/philox.cuh"
#include "runtime/team.cuh"

using Team = mw::Team<MW_GPU ? 128 : 1>;

struct ColumnArgs {
  const stored* x;
  const double* row_weights;
  const i64* extents;  // (data set, 2): its first row and its rows
  double* means;       // (data set, column); NaN if no cell is observed
  double* deviations;  // exactly 0 for a constant column
  i64 dim;
};

MW_KERNEL(describe_columns, ColumnArgs, 128) {
  const i64 set = mw::block_index() / a.dim, column = mw::block_index() % a.dim;
  const i64 first = a.extents[2 * set], end = first + a.extents[2 * set + 1];
  auto each_observed = [&](auto visit) {
    for (i64 row = first + Team::lane(); row < end; row += Team::size) {
      double value = a.x[row * a.dim + column];
      if (value == value) visit(value, a.row_weights ? a.row_weights[row] : 1.0);
    }
  };
  double top = -mw::infinity<double>();
  each_observed([&](double value, double) { top = mw::max(top, value); });
  top = Team::maximum(top);
  double sums[2] = {}, squares = 0;
  each_observed([&](double value, double weight) { sums[0] += weight, sums[1] += weight * (value - top); });
  Team::sum_each(sums);
  const double mean = top + sums[1] / sums[0];
  each_observed([&](double value, double weight) { squares += weight * (value - mean) * (value - mean); });
  squares = Team::sum(squares);
  if (Team::lane() != 0) return;
  a.means[mw::block_index()] = mean;
  a.deviations[mw::block_index()] = mw::sqrt(squares / sums[0]);
}

struct SeedArgs {
  const stored* x;
  const double* row_weights;
  const i64* extents;
  const double* means;           // (data set, column): they stand in for missing cells
  const double* inverse_scales;  // (fit, column)
  const i64* starts;             // one Start for each fit
  float* nearest;                // (fit, row): the squared distance to the nearest centre so far
  double* records;
  i64 nearest_stride;
  i64 components;
  i64 dim;
  i64 diagonal;
  u64 seed;
};

// `trials` candidates are drawn for each centre, and the one that leaves rows nearest is kept.
struct Start { i64 set, number, trials; };
constexpr int MAX_TRIALS = 8;

// One team seeds one fit. Each member owns a stretch of rows, and rows are drawn by inverting the
// running total in row order, so a row of weight 2 is chosen exactly when one of two copies would be.
MW_KERNEL(seed_centres, SeedArgs, 128) {
  const Start start = reinterpret_cast<const Start*>(a.starts)[mw::block_index()];
  const i64 fit = mw::block_index(), set = start.set;
  const int dim = int(a.dim), lane = Team::lane(), rows = int(a.extents[2 * set + 1]);
  const stored* x = a.x + a.extents[2 * set] * dim;
  const double* row_weights = a.row_weights ? a.row_weights + a.extents[2 * set] : nullptr;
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
      double gap = (cell(row, j) - cell(centre, j)) * inverse_scales[j];
      sum += gap * gap;
    }
    return float(mw::min(sum, 1e37));
  };

  for (int row = lane; row < rows; row += Team::size) nearest[row] = 1;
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
      for (int j = lane; j < dim; j += Team::size) component.mean()[j] = means[j];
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
      for (int row = lane; row < rows; row += Team::size)
        potential += weight(row) * mw::min(nearest[row], distance(row, candidates[trial]));
      potential = Team::sum(potential);
      if (potential < least) least = potential, chosen = candidates[trial];
    }
    for (int row = lane; row < rows; row += Team::size) {
      float found = distance(row, chosen);
      nearest[row] = k == 0 ? found : mw::min(nearest[row], found);
    }
    for (int j = lane; j < dim; j += Team::size) component.mean()[j] = cell(chosen, j);
  }
}
