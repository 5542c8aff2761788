// The GPU's sweep. A block holds a tile of rows in shared memory, and takes it through the E-step
// and the M-step's sums there: rows are read once, and responsibilities never reach device memory.
#include "mixture/tile_densities.cuh"
#include "mixture/tile_moments.cuh"
#include "runtime/team.cuh"

namespace mixture {

// The warps' panels in the E-step, and the threads' sums when they are written out.
constexpr int SCRATCH = WARPS * (PANEL_REALS > 32 * FLUSH_WIDTH ? PANEL_REALS : 32 * FLUSH_WIDTH);
constexpr int ROWS_PER_FLUSH = 512;  // of one thread: longer sums go on in float64

// A thread stays with one column, so its addresses are a constant step apart and many loads are in
// flight at once. Rows past the end repeat the first, and get no weight.
MW_INLINE void load_tile(const stored* from, int rows, real* x) {
  constexpr int WIDTH = DIM < THREADS ? DIM : THREADS, STEP = THREADS / WIDTH;
  constexpr int LOADS = ceil_div(TILE, STEP), IN_FLIGHT = LOADS < 16 ? LOADS : 16;
  const u32 thread = mw::thread_index();
  if (thread >= WIDTH * STEP) return;
  for (int column = thread % WIDTH; column < DIM; column += WIDTH) {
    const stored first_cell = from[column];
    MW_UNROLL_BY(1)
    for (int row = thread / WIDTH; row < TILE; row += IN_FLIGHT * STEP) {
      const stored* cells = from + (row * DIM + column);
      real* to = x + column_start(column) + row;
      stored values[IN_FLIGHT];
      FOR_UNROLLED(i, IN_FLIGHT)
        values[i] = i * STEP < rows - row ? cells[i * STEP * DIM] : first_cell;
      FOR_UNROLLED(i, IN_FLIGHT)
        if (TILE % (IN_FLIGHT * STEP) == 0 || i * STEP < TILE - row) to[i * STEP] = real(values[i]);
    }
  }
}

// Turns a row's log terms into its weighted responsibilities, and returns its log density.
MW_INLINE double normalise(real* terms, int components, real weight) {
  real largest = terms[0], sum = 0;
  MW_UNROLL_BY(8)
  for (int k = 1; k < components; ++k) largest = mw::max(largest, terms[k * PITCH]);
  MW_UNROLL_BY(8)
  for (int k = 0; k < components; ++k) sum += terms[k * PITCH] = mw::fast_exp(terms[k * PITCH] - largest);
  real scale = weight / sum;
  MW_UNROLL_BY(8)
  for (int k = 0; k < components; ++k) terms[k * PITCH] *= scale;
  return double(largest + mw::log(sum));
}

MW_INLINE void write_block_sum(double value, double* scratch, double* to) {
  value = mw::Team<32>::sum(value);
  __syncthreads();
  if (lane() == 0) scratch[warp()] = value;
  __syncthreads();
  if (mw::thread_index() != 0) return;
  for (int other = 1; other < WARPS; ++other) value += scratch[other];
  *to = value;
}

}  // namespace mixture

MW_KERNEL(sweep, SweepArgs, THREADS, BLOCKS_PER_PROCESSOR) {
  using namespace mixture;
  const Chunk chunk = a.chunks[mw::block_index()];
  if (!a.controls[chunk.fit].active()) return;
  const int thread = mw::thread_index(), components = int(a.components), chunk_rows = int(chunk.rows);
  real* scratch = mw::shared_memory<real>();
  real* x = scratch + SCRATCH;
  real* terms = x + column_start(COLUMNS);

  const int statistics = Moments{DIM, DIAGONAL}.size() * components;
  double* partial = a.partials ? a.partials + mw::block_index() * (statistics + 1) : nullptr;
  if (partial)
    for (int i = thread; i < statistics; i += THREADS) partial[i] = 0;
  for (int i = column_start(DIM) + thread; i < column_start(COLUMNS); i += THREADS) x[i] = 0;

  const int tasks = components * PATCHES, slices = SLICED ? THREADS / tasks : 1;
  auto centre_of = [&](const Patch& patch) {
    const i64 index = chunk.fit * components + patch.component;
    return Component<const double>(a.records, index, DIM, DIAGONAL).centre();
  };
  PatchSums sums;
  sums.clear();
  double log_likelihood = 0;
  int unflushed = 0;

  for (int done = 0; done < chunk_rows; done += TILE) {
    const i64 first_row = chunk.first_row + done;
    const int rows = mw::min(TILE, chunk_rows - done);
    PanelStream stream(a.panels + chunk.fit * a.panel_stride, scratch + warp() * PANEL_REALS,
                       density_tasks(components));
    __syncthreads();
    load_tile(a.x + first_row * DIM, rows, x);
    __syncthreads();
    tile_terms(stream, x, terms, components);
    __syncthreads();

    if (!partial) {
      for (int row = thread; row < rows; row += THREADS)
        write_scores(a, first_row + row, terms + row, PITCH, a.controls[chunk.fit].peak_offset);
      continue;
    }
    for (int row = thread; row < ceil_div(rows, VECTOR) * VECTOR; row += THREADS) {
      double weight = row >= rows ? 0.0 : a.row_weights ? a.row_weights[first_row + row] : 1.0;
      log_likelihood += weight * normalise(terms + row, components, real(weight));
    }
    __syncthreads();

    if constexpr (RESIDENT) {
      Patch patch(thread % tasks, components);
      if (thread < slices * tasks)
        sums.add<SPANS == 1, true>(patch, centre_of(patch), x, terms, rows, thread / tasks, slices);
      unflushed += TILE;
      if (unflushed >= ROWS_PER_FLUSH * slices || done + TILE >= chunk_rows) {
        if (SLICED) sums.flush_slices(slices, components, scratch, partial);
        else if (thread < tasks) sums.flush_alone(patch, components, partial);
        sums.clear();
        unflushed = 0;
      }
    } else {
      for (int task = thread; task < tasks; task += THREADS) {
        Patch patch(task, components);
        sums.clear();
        if (DIAGONAL || SPANS == 1 || patch.down == patch.across)
          sums.add<true, true>(patch, centre_of(patch), x, terms, rows, 0, 1);
        else
          sums.add<false, false>(patch, centre_of(patch), x, terms, rows, 0, 1);
        sums.flush_alone(patch, components, partial);
      }
    }
  }
  if (partial) write_block_sum(log_likelihood, reinterpret_cast<double*>(scratch), partial + statistics);
}
