// The shared-memory tile of tiles.cu. tiling.py chooses these constants:
//
//   DIM, DIAGONAL   the model's shape; the number of components is an argument
//   THREADS, TILE   a block's threads, and the rows that it holds at once
//   BLOCK, GROUP    the columns and components of a panel, in the E-step
//   SPAN            the columns that one thread sums moments over, in the M-step
//   RESIDENT        every moment has a thread of its own, so sums stay in registers between tiles
//   SLICED          every moment has several, which share the rows out
#pragma once
#include "mixture/sweep.cuh"

namespace mixture {

constexpr int ceil_div(int n, int d) { return (n + d - 1) / d; }

constexpr int WARPS = THREADS / 32;
constexpr int VECTOR = 16 / sizeof(real);  // rows in one load from shared memory
constexpr int PITCH = TILE + VECTOR;       // padded, so that neighbouring columns start in different banks
constexpr int BLOCKS = ceil_div(DIM, BLOCK), SPANS = ceil_div(DIM, SPAN);
constexpr int COLUMNS = BLOCKS * BLOCK;    // those past DIM hold zeros
static_assert(BLOCK % SPAN == 0, "a span lies within one block");

MW_INLINE int lane() { return u32(mw::thread_index()) % 32; }
MW_INLINE int warp() { return u32(mw::thread_index()) / 32; }

// Neighbouring rows of one column.
template <int ROWS> struct alignas(ROWS * sizeof(real)) Run { real at[ROWS]; };
template <int ROWS> MW_INLINE Run<ROWS> load_run(const real* from) {
  return *reinterpret_cast<const Run<ROWS>*>(from);
}

// The tile is stored by column. Each span is shifted, so that threads on different spans miss each other.
constexpr int column_start(int column) { return column * PITCH + column / SPAN * VECTOR; }

}  // namespace mixture
