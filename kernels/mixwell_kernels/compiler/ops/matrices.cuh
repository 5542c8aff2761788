// Factors and solves that a team makes together, in place, on batches of matrices in scratch memory.
// Each column or row is one step, with a sync after it, and a step's updates are shared out.
#pragma once
#include "runtime/vector.cuh"

constexpr int largest_power_of_two(int limit) { return limit < 2 ? 1 : 2 * largest_power_of_two(limit / 2); }

// Members are dealt out to matrices first, then along the axis of length SPAN that is contiguous in
// memory, then across it.
template <int BATCH, int SPAN> struct Shares {
  static constexpr int MATRICES = largest_power_of_two(BATCH < TEAM ? BATCH : TEAM), MEMBERS = TEAM / MATRICES;
  static constexpr int ALONG = largest_power_of_two(SPAN < MEMBERS ? SPAN : MEMBERS), ACROSS = MEMBERS / ALONG;
  static MW_INLINE int matrix() { return Team::lane() / MEMBERS; }
  static MW_INLINE int member() { return Team::lane() % MEMBERS; }
  static MW_INLINE int along() { return member() % ALONG; }
  static MW_INLINE int across() { return member() / ALONG; }
};

// Unrolling and inlining these nests only makes compiling slow. CUDA inlines them to know their address space.
#ifdef __CUDACC__
#define ROLLED MW_UNROLL_BY(1)
#define ROUTINE MW_INLINE
#else
#define ROLLED _Pragma("GCC unroll 1")
#define ROUTINE MW_NOINLINE
#endif
#define FOR_MATRICES(m) ROLLED for (int m = Share::matrix(); m < BATCH; m += Share::MATRICES)

// Column-major. A matrix that is not positive definite gives NaN from its first bad pivot on.
template <int BATCH, int N> ROUTINE void cholesky(real* matrices) {
  using Share = Shares<BATCH, (N + 1) / 2>;
  auto positive = [](real pivot) { return pivot > 0 ? pivot : mw::not_a_number<real>(); };
  ROLLED
  for (int j = 0; j + 1 < N; ++j) {
    FOR_MATRICES(m) {
      real *a = matrices + m * N * N, *done = a + j * N;
      const real inverse = 1 / positive(done[j]);
      ROLLED
      for (int k = j + 1 + Share::across(); k < N; k += Share::ACROSS) {
        const real factor = done[k] * inverse;
        MW_SIMD()
        for (int i = k + Share::along(); i < N; i += Share::ALONG) a[k * N + i] -= done[i] * factor;
      }
    }
    Team::sync();
  }
  FOR_MATRICES(m) {
    ROLLED
    for (int j = Share::across(); j < N; j += Share::ACROSS) {
      real* column = matrices + (m * N + j) * N;
      const real scale = 1 / mw::sqrt(positive(column[j]));
      for (int i = Share::along(); i < N; i += Share::ALONG)
        if (i != j) column[i] = i > j ? column[i] * scale : real(0);
    }
  }
  Team::sync();
  for (int pivot = Team::lane(); pivot < BATCH * N; pivot += TEAM) {
    real& diagonal = matrices[pivot * N + pivot % N];
    diagonal = mw::sqrt(positive(diagonal));
  }
}

// `solutions`, (BATCH, N, COLUMNS), holds the right-hand sides at first.
template <int BATCH, int N, int COLUMNS, bool LOWER, bool COLUMN_MAJOR>
ROUTINE void triangular_solve(real* solutions, const real* matrices) {
  using Share = Shares<BATCH, COLUMNS>;
  ROLLED
  for (int turn = 0; turn + 1 < N; ++turn) {
    const int j = LOWER ? turn : N - 1 - turn, begin = LOWER ? j + 1 : 0, end = LOWER ? N : j;
    FOR_MATRICES(m) {
      const real* a = matrices + m * N * N;
      real* x = solutions + m * N * COLUMNS;
      const real inverse = 1 / a[j * N + j];
      for (int i = begin + Share::across(); i < end; i += Share::ACROSS) {
        const real factor = a[COLUMN_MAJOR ? j * N + i : i * N + j] * inverse;
        MW_SIMD()
        for (int c = Share::along(); c < COLUMNS; c += Share::ALONG) x[i * COLUMNS + c] -= factor * x[j * COLUMNS + c];
      }
    }
    Team::sync();
  }
  ROLLED
  for (int at = Team::lane(); at < BATCH * N * COLUMNS; at += TEAM) {
    const int row = at / COLUMNS;
    solutions[at] /= matrices[row * N + row % N];
  }
}

// Gauss-Jordan elimination with row pivoting. Each matrix has N + 3 `notes`: the logarithm of the size of
// its determinant, its sign, the current pivot's reciprocal, and the row of each pivot.
template <int BATCH, int N> ROUTINE void invert(real* matrices, real* all_notes) {
  using Share = Shares<BATCH, N>;
  auto exchange = [](real& x, real& y) { const real first = x; x = y, y = first; };
  ROLLED
  for (int k = 0; k < N; ++k) {
    ROLLED
    for (int m = Team::lane(); m < BATCH; m += TEAM) {
      real *a = matrices + m * N * N, *notes = all_notes + m * (N + 3), pivot = a[k * N + k];
      int row = k;
      for (int i = k + 1; i < N; ++i)
        if (mw::abs(a[i * N + k]) > mw::abs(pivot)) pivot = a[i * N + k], row = i;
      if (k == 0) notes[0] = 0, notes[1] = 1;
      if (notes[1] != 0) notes[0] += mw::log(mw::abs(pivot));
      notes[1] *= pivot == 0 ? 0 : (pivot < 0) == (row == k) ? -1 : 1;
      notes[2] = 1 / pivot, notes[3 + k] = real(row);
    }
    Team::sync();
    FOR_MATRICES(m) {
      real* a = matrices + m * N * N;
      const int row = int(all_notes[m * (N + 3) + 3 + k]);
      for (int j = Share::member(); j < N; j += Share::MEMBERS) exchange(a[k * N + j], a[row * N + j]);
    }
    Team::sync();
    FOR_MATRICES(m) {
      real* a = matrices + m * N * N;
      ROLLED
      for (int i = Share::across(); i < N; i += Share::ACROSS) {
        const real factor = a[i * N + k] * all_notes[m * (N + 3) + 2];
        for (int j = Share::along(); j < N && i != k; j += Share::ALONG)
          if (j != k) a[i * N + j] -= factor * a[k * N + j];
      }
    }
    Team::sync();
    FOR_MATRICES(m) {
      real* a = matrices + m * N * N;
      const real inverse = all_notes[m * (N + 3) + 2];
      for (int j = Share::member(); j < N; j += Share::MEMBERS)
        if (j == k) a[k * N + k] = inverse;
        else a[k * N + j] *= inverse, a[j * N + k] *= -inverse;
    }
    Team::sync();
  }
  ROLLED
  for (int i = Team::lane(); i < BATCH * N; i += TEAM) {
    real* row = matrices + i * N;
    for (int k = N - 1; k >= 0; --k) exchange(row[k], row[int(all_notes[i / N * (N + 3) + 3 + k])]);
  }
}

#undef FOR_MATRICES
