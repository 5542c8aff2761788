// The M-step's sums on a tile. A thread owns one patch of one component's moments, in registers:
// a span of columns if diagonal, else a span by a span of the lower triangle. Where there are more
// threads than patches, they share the rows out in slices.
#pragma once
#include "mixture/tile_shape.cuh"

namespace mixture {

constexpr int PATCHES = DIAGONAL ? SPANS : SPANS * (SPANS + 1) / 2;  // of one component
constexpr int SUMS = 1 + SPAN + (DIAGONAL ? SPAN : SPAN * SPAN);     // count, first and second moments
constexpr int FLUSH_WIDTH = 8;                                       // sums written out at a time

// Tasks are numbered with the component fastest: a warp reads few columns, and writes neighbours.
// Patches on the diagonal come last, together, because they take a shorter loop.
struct Patch {
  int component, down, across;  // the last two count spans

  MW_INLINE Patch(int task, int components)
      : component(task % components), down(0), across(task / components) {
    constexpr int BELOW_DIAGONAL = PATCHES - SPANS;
    if (!DIAGONAL && SPANS == 1) across = 0;
    else if (across >= BELOW_DIAGONAL) down = across -= BELOW_DIAGONAL;
    else for (down = 1; across >= down; ++down) across -= down;
  }

  // Where a thread's sum belongs in the statistics, or -1 if it is padding or another patch's.
  MW_INLINE int destination(int sum, int components) const {
    constexpr Moments moments{DIM, DIAGONAL};
    int moment = -1, entry = sum - 1 - SPAN;
    if (sum == 0) {
      if (down == 0 && across == 0) moment = moments.count();
    } else if (entry < 0) {
      int i = down * SPAN + sum - 1;
      if (down == across && i < DIM) moment = moments.first(i);
    } else if (sum < SUMS) {
      int i = down * SPAN + (DIAGONAL ? entry : entry / SPAN), j = across * SPAN + entry % SPAN;
      if (j <= i && i < DIM) moment = moments.second(i, j);
    }
    return moment < 0 ? -1 : moment * components + component;
  }
};

class PatchSums {
 public:
  MW_INLINE void clear() { FOR_UNROLLED(i, SUMS) sums_[i] = 0; }

  // Adds every `slices`-th run of the tile's first `rows` rows. A patch known to lie on the diagonal is
  // TRIANGULAR; one known to lie off it need not sum the count and first moments, its MARGINS.
  template <bool TRIANGULAR, bool MARGINS>
  MW_INLINE void add(const Patch& patch, const double* centre, const real* x, const real* responsibilities,
                     int rows, int slice, int slices) {
    real centre_down[SPAN], centre_across[SPAN];
    FOR_UNROLLED(i, SPAN) {
      centre_down[i] = real(centre[mw::min(patch.down * SPAN + i, DIM - 1)]);
      centre_across[i] = real(centre[mw::min(patch.across * SPAN + i, DIM - 1)]);
    }
    const real *down = x + patch.down * column_start(SPAN), *across = x + patch.across * column_start(SPAN);
    MW_UNROLL_BY(1)
    for (int row = slice * VECTOR; row < rows; row += slices * VECTOR) {
      Run<VECTOR> shares = load_run<VECTOR>(responsibilities + patch.component * PITCH + row);
      if constexpr (MARGINS) {
        FOR_UNROLLED(r, VECTOR) sums_[0] += shares.at[r];
      }
      Run<VECTOR> others[SPAN];
      if constexpr (!DIAGONAL) {
        FOR_UNROLLED(j, SPAN) others[j] = offsets(across + j * PITCH + row, centre_across[j]);
      }
      FOR_UNROLLED(i, SPAN) {
        Run<VECTOR> own =
            !DIAGONAL && TRIANGULAR ? others[i] : offsets(down + i * PITCH + row, centre_down[i]);
        FOR_UNROLLED(r, VECTOR) {
          real weighted = shares.at[r] * own.at[r];
          if constexpr (MARGINS) sums_[1 + i] += weighted;
          if constexpr (DIAGONAL) {
            second(i) = mw::fma(weighted, own.at[r], second(i));
          } else {
            FOR_UNROLLED(j, (TRIANGULAR ? i + 1 : SPAN))
              second(i * SPAN + j) = mw::fma(weighted, others[j].at[r], second(i * SPAN + j));
          }
        }
      }
    }
  }

  // For a patch that has one thread. Loads go first, so that their latencies overlap.
  MW_INLINE void flush_alone(const Patch& patch, int components, double* partial) const {
    MW_UNROLL
    for (int first = 0; first < SUMS; first += FLUSH_WIDTH) {
      double before[FLUSH_WIDTH];
      FOR_UNROLLED(i, FLUSH_WIDTH) {
        int to = patch.destination(first + i, components);
        before[i] = to < 0 ? 0.0 : partial[to];
      }
      FOR_UNROLLED(i, FLUSH_WIDTH) {
        int to = patch.destination(first + i, components);
        if (to >= 0) partial[to] = before[i] + double(sums_[mw::min(first + i, SUMS - 1)]);
      }
    }
  }

  // For patches shared by slices, which are added in order. The whole block calls this.
  MW_INLINE void flush_slices(int slices, int components, real* scratch, double* partial) const {
    int tasks = components * PATCHES;
    MW_UNROLL
    for (int first = 0; first < SUMS; first += FLUSH_WIDTH) {
      __syncthreads();
      FOR_UNROLLED(i, FLUSH_WIDTH)
        scratch[i * THREADS + mw::thread_index()] = sums_[mw::min(first + i, SUMS - 1)];
      __syncthreads();
      MW_UNROLL_BY(1)
      for (int entry = mw::thread_index(); entry < FLUSH_WIDTH * tasks; entry += THREADS) {
        int i = entry / tasks, task = entry % tasks;
        int to = Patch(task, components).destination(first + i, components);
        if (to < 0) continue;
        double total = 0, before = partial[to];
        MW_UNROLL_BY(4)
        for (int slice = 0; slice < slices; ++slice)
          total += double(scratch[i * THREADS + slice * tasks + task]);
        partial[to] = before + total;
      }
    }
  }

 private:
  static MW_INLINE Run<VECTOR> offsets(const real* from, real centre) {
    Run<VECTOR> run = load_run<VECTOR>(from);
    FOR_UNROLLED(r, VECTOR) run.at[r] -= centre;
    return run;
  }
  MW_INLINE real& second(int entry) { return sums_[1 + SPAN + entry]; }

  real sums_[SUMS];
};

}  // namespace mixture
