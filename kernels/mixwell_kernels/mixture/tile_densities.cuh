// The E-step on a tile: each component's log weight plus log density, at each row.
//
// A warp takes a group of components and 32 runs of rows. Parameters reach it one panel at a time,
// through shared memory, so a model of any size needs only a panel's room for each warp.
#pragma once
#include "mixture/tile_shape.cuh"

namespace mixture {

constexpr int LANE_ROWS = TILE >= 32 * VECTOR ? VECTOR : ceil_div(TILE, 32);
constexpr int ROW_GROUPS = ceil_div(TILE, 32 * LANE_ROWS);

// Both forms whiten a row as z = whitener (x - centre) + bias.
#if DIAGONAL
struct alignas(16) Panel {
  struct { real centre[GROUP], whitener[GROUP], bias[GROUP]; } column[BLOCK];
  real peak[GROUP];
};
constexpr int GROUP_PANELS = BLOCKS;
#else
// Block (I, J) of the lower triangle, by column, with the centres of J and the biases of I.
struct alignas(16) Panel { real whitener[BLOCK][BLOCK], centre[BLOCK], bias[BLOCK], peak[1]; };
constexpr int GROUP_PANELS = BLOCKS * (BLOCKS + 1) / 2;
#endif
constexpr int PANEL_REALS = sizeof(Panel) / sizeof(real);

// A warp's panels. The next one is on its way into registers while the present one is in use.
class PanelStream {
 public:
  MW_INLINE PanelStream(const real* panels, real* buffer, int tasks)
      : panels_(panels), buffer_(buffer), tasks_(tasks), task_(warp()), panel_(0) {
    fetch();
  }

  MW_INLINE const Panel& next() {
    __syncwarp();
    FOR_UNROLLED(i, LOADS)
      if (within(i)) buffer_[32 * i + lane()] = ahead_[i];
    __syncwarp();
    if (++panel_ == GROUP_PANELS) panel_ = 0, task_ += WARPS;
    fetch();
    return *reinterpret_cast<const Panel*>(buffer_);
  }

 private:
  static constexpr int LOADS = ceil_div(PANEL_REALS, 32);
  static MW_INLINE bool within(int i) { return 32 * i + 32 <= PANEL_REALS || 32 * i + lane() < PANEL_REALS; }

  MW_INLINE void fetch() {
    int group = mw::min(task_, tasks_ - 1) / ROW_GROUPS;
    const real* from = panels_ + ((group * GROUP_PANELS + panel_) * PANEL_REALS + lane());
    FOR_UNROLLED(i, LOADS) ahead_[i] = within(i) ? from[32 * i] : real(0);
  }

  const real* panels_;
  real* buffer_;
  int tasks_, task_, panel_;
  real ahead_[LOADS];
};

#if DIAGONAL

MW_INLINE void group_terms(PanelStream& stream, const real* x, Run<LANE_ROWS> (&terms)[GROUP]) {
  real squares[GROUP][LANE_ROWS] = {};
  const Panel* panel;
  MW_UNROLL_BY(1)
  for (int block = 0; block < BLOCKS; ++block) {
    panel = &stream.next();
    FOR_UNROLLED(j, BLOCK) {
      Run<LANE_ROWS> values = load_run<LANE_ROWS>(x + block * column_start(BLOCK) + column_start(j));
      const auto& column = panel->column[j];
      FOR_UNROLLED(g, GROUP) {
        FOR_UNROLLED(r, LANE_ROWS) {
          real z = mw::fma(values.at[r] - column.centre[g], column.whitener[g], column.bias[g]);
          squares[g][r] = mw::fma(z, z, squares[g][r]);
        }
      }
    }
  }
  FOR_UNROLLED(g, GROUP) {
    FOR_UNROLLED(r, LANE_ROWS) terms[g].at[r] = panel->peak[g] - real(0.5) * squares[g][r];
  }
}

#else

template <bool TRIANGULAR>
MW_INLINE void whiten(const Panel& panel, const real* x, real (&z)[BLOCK][LANE_ROWS]) {
  FOR_UNROLLED(j, BLOCK) {
    Run<LANE_ROWS> offsets = load_run<LANE_ROWS>(x + column_start(j));
    FOR_UNROLLED(r, LANE_ROWS) offsets.at[r] -= panel.centre[j];
    MW_UNROLL
    for (int i = TRIANGULAR ? j : 0; i < BLOCK; ++i) {
      FOR_UNROLLED(r, LANE_ROWS) z[i][r] = mw::fma(panel.whitener[j][i], offsets.at[r], z[i][r]);
    }
  }
}

MW_INLINE void group_terms(PanelStream& stream, const real* x, Run<LANE_ROWS> (&terms)[1]) {
  real squares[LANE_ROWS] = {};
  const Panel* panel;
  MW_UNROLL_BY(1)
  for (int block = 0; block < BLOCKS; ++block) {
    panel = &stream.next();
    real z[BLOCK][LANE_ROWS];
    FOR_UNROLLED(i, BLOCK) {
      FOR_UNROLLED(r, LANE_ROWS) z[i][r] = panel->bias[i];
    }
    MW_UNROLL_BY(1)
    for (int earlier = 0; earlier < block; ++earlier) {
      whiten<false>(*panel, x + earlier * column_start(BLOCK), z);
      panel = &stream.next();
    }
    whiten<true>(*panel, x + block * column_start(BLOCK), z);
    FOR_UNROLLED(i, BLOCK) {
      FOR_UNROLLED(r, LANE_ROWS) squares[r] = mw::fma(z[i][r], z[i][r], squares[r]);
    }
  }
  FOR_UNROLLED(r, LANE_ROWS) terms[0].at[r] = panel->peak[0] - real(0.5) * squares[r];
}

#endif

MW_INLINE int density_tasks(int components) { return ceil_div(components, GROUP) * ROW_GROUPS; }

// Fills terms[component * PITCH + row].
MW_INLINE void tile_terms(PanelStream& stream, const real* x, real* terms, int components) {
  for (int task = warp(); task < density_tasks(components); task += WARPS) {
    int first = task / ROW_GROUPS * GROUP;
    int row = (task % ROW_GROUPS * 32 + lane()) * LANE_ROWS;
    Run<LANE_ROWS> found[GROUP];
    group_terms(stream, x + row % TILE, found);
    FOR_UNROLLED(g, GROUP)
      if (first + g < components && row < TILE)
        *reinterpret_cast<Run<LANE_ROWS>*>(terms + (first + g) * PITCH + row) = found[g];
  }
}

}  // namespace mixture
