// Eigenvalues and eigenvectors of symmetric matrices.
//
// Jacobi's method suits a team, because N / 2 rotations with no row in common are made at once (Brent and Luk 1985).
// It needs several times LAPACK's arithmetic, so the CPU keeps it for the smallest orders.
#pragma once
#include "compiler/ops/groups.cuh"
#if !MW_GPU
#include "runtime/blas.cuh"
#endif

// The rounds of a tournament, in which each row meets each other once. If N is odd, row N stands for a bye.
template <int N> struct RoundRobin {
  static constexpr int PAIRS = (N + 1) / 2, ROUNDS = 2 * PAIRS - 1;
  static MW_INLINE int first(int round, int pair) { return round - pair + (round < pair ? ROUNDS : 0); }
  static MW_INLINE int second(int round, int pair) {
    return pair == 0 ? ROUNDS : round + pair - (round + pair >= ROUNDS ? ROUNDS : 0);
  }
};

// Makes `a` diagonal, to within `negligible`, and the rows of `vectors` its eigenvectors.
// `rotations` has four reals for each pair: a cosine, a sine, and the two new entries of the diagonal.
template <class Share, int N> MW_INLINE void jacobi_sweeps(real* a, real* vectors, real* rotations, real negligible) {
  using Order = RoundRobin<N>;
  constexpr int PAIRS = Order::PAIRS, MAX_SWEEPS = 60;  // convergence is quadratic, and takes about 10
  auto rotate = [](const real* rotation, real& x, real& y) {
    const real first = rotation[0] * x - rotation[1] * y;
    y = rotation[1] * x + rotation[0] * y, x = first;
  };
  auto off_diagonal = [&](int at) { return at / N == at % N ? real(0) : mw::abs(a[at]); };
  Share::template each<N * N>([&](int at) { vectors[at] = at / N == at % N; });
  ROLLED
  for (int sweep = 0; sweep < MAX_SWEEPS && Share::template largest<N * N>(off_diagonal) > negligible; ++sweep) {
    ROLLED
    for (int round = 0; round < Order::ROUNDS; ++round) {
      Share::template each<PAIRS>([&](int pair) {
        const int p = Order::first(round, pair), q = Order::second(round, pair);
        real* rotation = rotations + 4 * pair;
        rotation[1] = 0;
        if (q == N || mw::max(mw::abs(a[p * N + q]), mw::abs(a[q * N + p])) <= negligible / 2) return;
        const real corner = a[p * N + q], cotangent = (a[q * N + q] - a[p * N + p]) / (2 * corner);
        const real size = 1 / (mw::abs(cotangent) + mw::sqrt(1 + cotangent * cotangent));
        const real tangent = cotangent < 0 ? -size : size, cosine = 1 / mw::sqrt(1 + tangent * tangent);
        rotation[0] = cosine, rotation[1] = tangent * cosine;
        rotation[2] = a[p * N + p] - tangent * corner, rotation[3] = a[q * N + q] + tangent * corner;
      });
      Share::template each<PAIRS * N>([&](int at) {
        const int pair = at / N, p = Order::first(round, pair) * N + at % N, q = Order::second(round, pair) * N + at % N;
        const real rotation[2] = {rotations[4 * pair], rotations[4 * pair + 1]};
        if (rotation[1] != 0) rotate(rotation, a[p], a[q]), rotate(rotation, vectors[p], vectors[q]);
      });
      Share::template each<PAIRS * N>([&](int at) {
        const int i = at / PAIRS, pair = at % PAIRS, p = Order::first(round, pair), q = Order::second(round, pair);
        const real* rotation = rotations + 4 * pair;
        real* row = a + i * N;
        if (rotation[1] == 0) return;
        if (i == p) row[p] = rotation[2], row[q] = 0;
        else if (i == q) row[p] = 0, row[q] = rotation[3];
        else rotate(rotation, row[p], row[q]);
      });
    }
  }
}

template <class Share, int N> MW_INLINE void jacobi_eigen(real* a, real* values, real* spare, real scale) {
  real *vectors = spare, *unsorted = spare + N * N;
  jacobi_sweeps<Share, N>(a, vectors, unsorted, scale * (MACHINE_EPSILON / 4));
  Share::template each<N>([&](int j) { unsorted[j] = a[j * N + j]; });
  Share::template each<N>([&](int j) {
    int rank = 0;
    for (int i = 0; i < N; ++i) rank += unsorted[i] < unsorted[j] || (unsorted[i] == unsorted[j] && i < j);
    values[rank] = unsorted[j];
    for (int i = 0; i < N; ++i) a[rank * N + i] = vectors[j * N + i];
  });
}

// Returns whether it succeeded.
template <class Share, int N> MW_INLINE bool sorted_eigen(real* a, real* values, real* spare) {
  const real scale = Share::template largest<N * N>([&](int at) { return mw::abs(a[at]); });
  if (!mw::is_finite(scale * (2 * N))) return false;  // no eigenvalue, or difference of two, is larger
#if !MW_GPU
  if constexpr (N > 4) {
    constexpr int REALS = 2 * N * N + 6 * N + 1, INTEGERS = 5 * N + 3;
    alignas(64) static thread_local real work[REALS];
    int integers[INTEGERS], failed = 0;
    mw::blas(mw::Blas::syevd, 'V', 'L', N, a, N, values, &work[0], REALS, &integers[0], INTEGERS, &failed);
    return !failed;
  }
#endif
  jacobi_eigen<Share, N>(a, values, spare, scale);
  return true;
}

// Each matrix is whole at first, and its rows are then its eigenvectors, by increasing eigenvalue.
// Their signs are as in matrix_functions.py. `spare` has N * N + 2 * N + 2 reals for each group.
template <int BATCH, int N> ROUTINE void symmetric_eigen(real* matrices, real* all_values, real* spare) {
  using Share = Groups<BATCH, N * N / 2>;
  FOR_GROUP_MATRICES(m) {
    real *a = matrices + m * N * N, *values = all_values + m * N;
    const bool found = sorted_eigen<Share, N>(a, values, spare + Share::index() * (N * N + 2 * N + 2));
    Share::template each<N>([&](int j) {
      real weighted = 0;
      for (int i = 0; i < N; ++i) weighted += a[j * N + i] / real(i + mw::PI);
      const real sign = !found ? mw::not_a_number<real>() : weighted < 0 ? -1 : 1;
      for (int i = 0; i < N; ++i) a[j * N + i] *= sign;
      if (!found) values[j] = sign;
    });
  }
}
