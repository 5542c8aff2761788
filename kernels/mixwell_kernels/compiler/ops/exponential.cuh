// The matrix exponential, by a Taylor series with scaling and squaring. It needs only products.
// Its derivative in a direction follows each step by the product rule (Al-Mohy and Higham 2009).
#pragma once
#include "compiler/ops/groups.cuh"
#include "compiler/ops/products.cuh"

template <class Share, int N> MW_INLINE void group_product(real* out, const real* a, const real* b) {
  // The team's own products may sync all teams of a warp, which differ in their numbers of squarings.
  if constexpr (N > 4 && Share::SIZE == TEAM && (TEAM >= 32 || !MW_GPU)) {
    const Matrices left = {a, 0, N, 1}, right = {b, 0, N, 1};
    if constexpr (N <= 32) small_product<N, N, N, NOWHERE, NOWHERE>(out, left, right, 1);
    else large_product<NOWHERE, NOWHERE>(out, left, right, 1, N, N, N);
    Team::sync();
  } else {
    Share::template each<N * N>([&](int at) {
      real sum = 0;
      for (int k = 0; k < N; ++k) sum += a[at / N * N + k] * b[k * N + at % N];
      out[at] = sum;
    });
  }
}

// `work` has room for 4 matrices, or for 9 with DERIVATIVE. Each matrix's slope is 4 places after it.
template <class Share, int N, bool DERIVATIVE> MW_INLINE void exponentiate(real* out, const real* matrix, real* work) {
  constexpr int SIZE = N * N, SLOPE = 4 * SIZE;
  constexpr int DEGREE = sizeof(real) == 4 ? 11 : 19;  // for a norm up to 1, the next term is below rounding
  real *a = work, *square = a + SIZE, *x = square + SIZE, *product = x + SIZE;
  auto multiply = [&](real* to, const real* left, const real* right) {
    group_product<Share, N>(to, left, right);
    if constexpr (DERIVATIVE) {
      group_product<Share, N>(to + SLOPE, left + SLOPE, right);
      group_product<Share, N>(work + 2 * SLOPE, left, right + SLOPE);
      Share::template each<SIZE>([&](int at) { to[SLOPE + at] += work[2 * SLOPE + at]; });
    }
  };

  real norm = Share::template largest<N>([&](int column) {
    real sum = 0;
    for (int i = 0; i < N; ++i) sum += mw::abs(matrix[i * N + column]);
    return sum;
  });
  real scale = mw::is_finite(norm) ? 1 : mw::not_a_number<real>();
  int squarings = 0;
  for (; norm * scale > 1; scale /= 2) ++squarings;
  Share::template each<SIZE>([&](int at) {
    a[at] = matrix[at] * scale, x[at] = (at / N == at % N) + a[at] * (real(1) / DEGREE);
    if constexpr (DERIVATIVE) a[SLOPE + at] = out[at] * scale, x[SLOPE + at] = a[SLOPE + at] * (real(1) / DEGREE);
  });
  multiply(square, a, a);
  ROLLED
  for (int k = DEGREE - 2; k > 0; k -= 2) {  // Horner's rule, two terms at a time
    multiply(product, square, x);
    const real linear = real(1) / k, rest = linear / (k + 1);
    Share::template each<SIZE>([&](int at) {
      x[at] = (at / N == at % N) + (linear * a[at] + rest * product[at]);
      if constexpr (DERIVATIVE) x[SLOPE + at] = linear * a[SLOPE + at] + rest * product[SLOPE + at];
    });
  }
  ROLLED
  for (int k = 0; k < squarings; ++k) {
    multiply(product, x, x);
    Share::template each<SIZE>([&](int at) {
      x[at] = product[at];
      if constexpr (DERIVATIVE) x[SLOPE + at] = product[SLOPE + at];
    });
  }
  Share::template each<SIZE>([&](int at) { out[at] = x[DERIVATIVE * SLOPE + at]; });
}

// With DERIVATIVE, `out` holds the directions at first. Up to order 4, one member takes a matrix in its registers.
// Above that, `spare` has the work of `exponentiate` for each group.
template <int BATCH, int N, bool DERIVATIVE> ROUTINE void matrix_exponential(real* out, const real* matrices, real* spare) {
  using Share = Groups<BATCH, N <= 4 ? 1 : N * N>;
  constexpr int WORK = (DERIVATIVE ? 9 : 4) * N * N;
  FOR_GROUP_MATRICES(m) {
    real own[N <= 4 ? WORK : 1];
    exponentiate<Share, N, DERIVATIVE>(out + m * N * N, matrices + m * N * N, N <= 4 ? own : spare + Share::index() * WORK);
  }
}
