// See products.cuh. A call to BLAS costs more than a small product does, so those are plain loops.
#pragma once
#include "runtime/blas.cuh"

// B is copied to rows of whole vectors, and a few rows of the result stay in registers. With SPARSE, the zeros
// of A are skipped; the processor soon predicts their places. The vectors are explicit because GCC 12
// miscompiles that skip when it vectorises by itself.
template <int M, int K, int N, bool SPARSE, bool TRANSPOSED> MW_NOINLINE void vector_product(real* out, Matrices a, Matrices b) {
  constexpr int LANES = 32 / sizeof(real), WIDTH = (N + LANES - 1) / LANES;
  constexpr int ROWS = SPARSE || WIDTH > 6 ? 1 : WIDTH > 3 ? 2 : 3;
  typedef real Lanes __attribute__((vector_size(32)));
  Lanes right[K][WIDTH];
  _Pragma("GCC unroll 1") for (int k = 0; k < K; ++k) {
    right[k][WIDTH - 1] = Lanes{};
    real* row = reinterpret_cast<real*>(right[k]);
    if (b.column == 1) __builtin_memcpy(row, b.first + k * b.row, N * sizeof(real));
    else for (int j = 0; j < N; ++j) row[j] = b(k, j);
  }
  _Pragma("GCC unroll 1") for (int first = 0; first < M; first += ROWS) {
    Lanes sums[ROWS][WIDTH] = {};
    _Pragma("GCC unroll 1") for (int k = 0; k < K; ++k)
      for (int i = 0; i < ROWS; ++i)
        if (const real factor = a(mw::min(first + i, M - 1), k); !SPARSE || factor != 0)
          for (int j = 0; j < WIDTH; ++j) sums[i][j] += factor * right[k][j];
    for (int i = 0; i < ROWS && first + i < M; ++i)
      if (!TRANSPOSED) __builtin_memcpy(out + (first + i) * N, sums[i], N * sizeof(real));
      else for (int j = 0; j < N; ++j) out[j * M + first + i] = sums[i][j / LANES][j % LANES];
  }
}

template <int M, int K, int N, int A_ZEROS, int B_ZEROS> MW_INLINE void small_product(real* out, Matrices a, Matrices b, int count) {
  for (int m = 0; m < count; ++m, out += M * N)
    if constexpr (B_ZEROS == MOSTLY) vector_product<N, K, M, true, true>(out, b.number(m).transposed(), a.number(m).transposed());
    else vector_product<M, K, N, A_ZEROS == MOSTLY, false>(out, a.number(m), b.number(m));
}

// BLAS is column-major, so it is asked for the transposed product.
template <int, int> MW_INLINE void large_product(real* out, Matrices a, Matrices b, int count, int m, int k, int n) {
  auto order = [](Matrices x) { return x.column == 1 ? 'N' : 'T'; };
  auto pitch = [](Matrices x) { return x.column == 1 ? x.row : x.column; };
  for (int at = 0; at < count; ++at)
    mw::blas(mw::Blas::gemm, order(b), order(a), n, m, k, real(1), b.number(at).first, pitch(b), a.number(at).first,
             pitch(a), real(0), out + at * m * n, n);
}

template <bool BY_ROWS> MW_INLINE void times_vector(real* out, Matrices a, Matrices x, real*, int count, int m, int k) {
  for (int at = 0; at < count; ++at)
    mw::blas(mw::Blas::gemv, BY_ROWS ? 'T' : 'N', BY_ROWS ? k : m, BY_ROWS ? m : k, real(1), a.number(at).first,
             BY_ROWS ? a.row : a.column, x.number(at).first, x.row, real(0), out + at * m, 1);
}
