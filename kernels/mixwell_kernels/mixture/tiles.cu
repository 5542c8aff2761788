// The GPU's sweep. A block holds a tile of rows in shared memory, and takes it through the E-step
// and the M-step's sums there: rows are read once, and responsibilities never reach device memory.
#include "mixture/tile_densities.cuh"
#include "mixture/tile_moments.cuh"
#include "runtime/team.cuh"

namespace mixture {

constexpr int SCRATCH = WARPS * PANEL_REALS > FLUSH_WIDTH * THREADS ? WARPS * PANEL_REALS : FLUSH_WIDTH * THREADS;
constexpr int ROWS_PER_FLUSH = 512;  // of one thread: longer sums go on in float64

// Rows past the end repeat the first, and get no weight.
MW_INLINE void load_tile(const stored* from, int rows, real* x) {
  constexpr int LOADS = ceil_div(TILE * DIM, THREADS), IN_FLIGHT = LOADS < 16 ? LOADS : 16;
  MW_UNROLL_BY(1)
  for (u32 first = mw::thread_index(); first < TILE * DIM; first += IN_FLIGHT * THREADS) {
    stored values[IN_FLIGHT];
    MW_UNROLL
    for (int i = 0; i < IN_FLIGHT; ++i) {
      u32 cell = first + i * THREADS;
      values[i] = from[cell < u32(rows * DIM) ? cell : cell % DIM];
    }
    MW_UNROLL
    for (int i = 0; i < IN_FLIGHT; ++i) {
      u32 cell = first + i * THREADS;
      if (cell < TILE * DIM) x[column_start(cell % DIM) + cell / DIM] = real(values[i]);
    }
  }
}

// Turns a row's log terms into its weighted responsibilities, and returns its log density.
MW_INLINE double normalise(real* terms, int components, real weight) {
  real largest = terms[0], sum = 0;
  MW_UNROLL_BY(4)
  for (int k = 1; k < components; ++k) largest = mw::max(largest, terms[k * PITCH]);
  MW_UNROLL_BY(4)
  for (int k = 0; k < components; ++k) sum += terms[k * PITCH] = mw::fast_exp(terms[k * PITCH] - largest);
  real scale = weight / sum;
  MW_UNROLL_BY(4)
  for (int k = 0; k < components; ++k) terms[k * PITCH] *= scale;
  return double(largest + mw::log(sum));
}

MW_INLINE void write_block_sum(double value, double* scratch, double* to) {
  value = mw::Team<32>::sum(value);
  __syncthreads();
  if (mw::thread_index() % 32 == 0) scratch[mw::thread_index() / 32] = value;
  __syncthreads();
  if (mw::thread_index() != 0) return;
  for (int warp = 1; warp < WARPS; ++warp) value += scratch[warp];
  *to = value;
}

}  // namespace mixture

MW_KERNEL(sweep, SweepArgs, THREADS, BLOCKS_PER_PROCESSOR) {
  using namespace mixture;
  const Chunk chunk = own_chunk(a);
  if (!control_of(a, chunk).active()) return;
  const int thread = mw::thread_index(), components = int(a.components), chunk_rows = int(chunk.rows);
  real* scratch = mw::shared_memory<real>();
  real* x = scratch + SCRATCH;
  real* terms = x + column_start(COLUMNS);

  const int statistics = Moments{DIM, DIAGONAL}.size() * components;
  double* partial = a.partials ? a.partials + mw::block_index() * (statistics + 1) : nullptr;
  if (partial)
    for (int i = thread; i < statistics; i += THREADS) partial[i] = 0;
  for (int i = column_start(DIM) + thread; i < column_start(COLUMNS); i += THREADS) x[i] = 0;

  const int tasks = components * PATCHES, slices = RESIDENT ? THREADS / tasks : 1;
  auto centre_of = [&](const Patch& patch) {
    return Component<const double>(a.records, chunk.fit * components + patch.component, DIM, DIAGONAL).centre();
  };
  PatchSums sums;
  sums.clear();
  double log_likelihood = 0;
  int unflushed = 0;

  for (int done = 0; done < chunk_rows; done += TILE) {
    const i64 first_row = chunk.first_row + done;
    const int rows = mw::min(TILE, chunk_rows - done);
    PanelStream stream(a.panels + chunk.fit * a.panel_stride, scratch + thread / 32 * PANEL_REALS,
                       density_tasks(components));
    __syncthreads();
    load_tile(a.x + first_row * DIM, rows, x);
    __syncthreads();
    tile_terms(stream, x, terms, components);
    __syncthreads();

    if (!partial) {
      for (int row = thread; row < rows; row += THREADS)
        write_scores(a, first_row + row, terms + row, PITCH, control_of(a, chunk).peak_offset);
      continue;
    }
    for (int row = thread; row < ceil_div(rows, VECTOR) * VECTOR; row += THREADS) {
      double weight = row >= rows ? 0.0 : a.row_weights ? a.row_weights[first_row + row] : 1.0;
      log_likelihood += weight * normalise(terms + row, components, real(weight));
    }
    __syncthreads();

    if constexpr (RESIDENT) {
      Patch patch(thread % tasks, components);
      if (thread < slices * tasks) sums.add(patch, centre_of(patch), x, terms, rows, thread / tasks, slices);
      unflushed += TILE;
      if (unflushed >= ROWS_PER_FLUSH * slices || done + TILE >= chunk_rows) {
        sums.flush_slices(slices, components, scratch, partial);
        sums.clear();
        unflushed = 0;
      }
    } else {
      for (int task = thread; task < tasks; task += THREADS) {
        Patch patch(task, components);
        sums.clear();
        sums.add(patch, centre_of(patch), x, terms, rows, 0, 1);
        sums.flush_alone(patch, components, partial);
      }
    }
  }
  if (partial) write_block_sum(log_likelihood, reinterpret_cast<double*>(scratch), partial + statistics);
}
