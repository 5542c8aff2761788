// A stage of a training step: a matrix product, then some arithmetic on each piece of the result.
//
// With FUSED, the kernel takes the product itself. Otherwise a library has left it in `sums`. Every
// matrix is contiguous, and both its sides are multiples of 4.
#pragma once
#include "vae/rows.cuh"

struct StageArgs {
  const real* left;
  const real* right;
  const real* sums;
  i64 rows;           // of the product
  i64 columns;        // of the product
  i64 depth;          // the terms in each sum
  i64 length;         // of the columns, those that are not padding
  i64 side;           // a block takes a square of 4 * side rows and columns
  real* out;
  real* kept;         // what the forward pass keeps for the backward pass, or Adam's moments
  double* losses;     // (rows, a quarter of the width of `out`), added up over steps
  const real* shares; // each row's weight in the batch's mean: zero past the end of a short batch
  const real* rates;  // this step's two Adam factors
  i64* clock;         // the steps taken so far
  u64 seed;
};

enum class Form {
  forward,   // left * right^T: activations and weights
  backward,  // left * right: gradients and weights
  outer,     // left^T * right: gradients and activations
};

#if FUSED
// Four rows or columns of an operand, four terms deep: block[line][term].
template <bool TERMS_ADJACENT>
MW_INLINE void load_block(const real* matrix, i64 line, i64 lines, int term, int depth, real (&block)[4][4]) {
  MW_UNROLL
  for (int i = 0; i < 4; ++i) {
    const i64 at = TERMS_ADJACENT ? (line + i) * depth + term : (term + i) * lines + line;
    const Piece piece = *reinterpret_cast<const Piece*>(matrix + at);
    MW_UNROLL
    for (int j = 0; j < 4; ++j) (TERMS_ADJACENT ? block[i][j] : block[j][i]) = piece[j];
  }
}

// A small product is bound by latency, so each square's sums are split over the whole block: a thread
// takes 4 x 4 of them, and a slice of their terms. Calls finish(row, first column, pieces), with a piece
// from each of the PARTS equal parts of the product's columns.
template <Form FORM, int PARTS = 1, class Finish>
MW_INLINE void for_each_piece(const StageArgs& a, Finish finish) {
  const int thread = mw::thread_index(), side = int(a.side), span = 4 * side, depth = int(a.depth);
  const int across = (int(a.length) + span - 1) / span, slices = THREADS / (side * side);
  const i64 top = i64(int(mw::block_index()) / across) * span;
  const int leftmost = int(mw::block_index()) % across * span;
  Piece* partial = mw::shared_memory<Piece>();  // (PARTS, slices, span, side)

  const int slice = thread / (side * side), down = thread / side % side * 4, along = thread % side;
  if (top + down < a.rows && leftmost + 4 * along < a.length) {
    Piece sums[PARTS][4] = {};
    MW_UNROLL_BY(UNROLL)
    for (int term = 4 * slice; term < depth; term += 4 * slices) {
      real left[4][4], right[4][4];
      load_block<FORM != Form::outer>(a.left, top + down, a.rows, term, depth, left);
      MW_UNROLL
      for (int part = 0; part < PARTS; ++part) {
        const i64 column = part * (a.columns / PARTS) + leftmost + 4 * along;
        load_block<FORM == Form::forward>(a.right, column, a.columns, term, depth, right);
        MW_UNROLL
        for (int entry = 0; entry < 64; ++entry) {
          const int k = entry / 16, i = entry / 4 % 4, j = entry % 4;
          sums[part][i][j] += left[i][k] * right[j][k];
        }
      }
    }
    MW_UNROLL
    for (int entry = 0; entry < 4 * PARTS; ++entry) {
      const int part = entry / 4, i = entry % 4;
      partial[((part * slices + slice) * span + down + i) * side + along] = sums[part][i];
    }
  }
  __syncthreads();

  const i64 row = top + thread / side;
  const int first = leftmost + 4 * along;
  if (thread >= span * side || row >= a.rows || first >= a.length) return;
  Piece totals[PARTS] = {};
  MW_UNROLL_BY(4)
  for (int from = 0; from < slices; ++from) {
    MW_UNROLL
    for (int part = 0; part < PARTS; ++part) {
      const Piece piece = partial[(part * slices + from) * span * side + thread];
      MW_UNROLL
      for (int i = 0; i < 4; ++i) totals[part][i] += piece[i];
    }
  }
  finish(row, first, totals);
}
#else
template <Form FORM, int PARTS = 1, class Finish>
MW_INLINE void for_each_piece(const StageArgs& a, Finish finish) {
  const int width = int(a.columns / PARTS);
  for_each_row(a.rows, [&](i64 row, bool live) {
    for (int first = first_column(); live && first < a.length; first += PIECE_STRIDE) {
      Piece totals[PARTS];
      MW_UNROLL
      for (int part = 0; part < PARTS; ++part)
        totals[part] = load(a.sums + row * a.columns + part * width, first, width);
      finish(row, first, totals);
    }
  });
}
#endif
