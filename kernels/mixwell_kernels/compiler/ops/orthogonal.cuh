// The orthogonal factor of a thin QR decomposition, by Householder reflections with the signs of LAPACK's geqrf.
#pragma once
#include "compiler/ops/groups.cuh"

// Both `out` and `matrices`, which is overwritten, are (BATCH, M, N) in column-major order, with M >= N.
// `spare` has 2 * N reals for each group.
template <int BATCH, int M, int N> ROUTINE void orthogonal_factor(real* out, real* matrices, real* spare) {
  using Share = Groups<BATCH, N * (M / 4 + 1)>;
  // A few members share each column, and always take the same rows of it.
  constexpr int ALONG = largest_power_of_two(Share::SIZE / N < 32 ? Share::SIZE / N : 32), ACROSS = Share::SIZE / ALONG;
  using Column = mw::Team<ALONG>;
  const int along = Column::lane(), across = Share::Group::lane() / ALONG;
  auto first_below = [&](int j) { return j + 1 + ((along - j - 1) & (ALONG - 1)); };
  auto dot_below = [&](int j, const real* x, const real* y) {
    real sum = 0;
    MW_SIMD(reduction(+ : sum))
    for (int i = first_below(j); i < M; i += ALONG) sum += x[i] * y[i];
    return Column::sum(sum);
  };
  // Reflection j is I - weight v v', where v is 1 in row j, and below that `scale` times column j.
  real *weights = spare + Share::index() * 2 * N, *scales = weights + N;
  auto reflect = [&](int j, const real* column, real weight, real scale, real head, real* y) {
    const real amount = weight * (head + scale * dot_below(j, column, y));
    MW_SIMD()
    for (int i = first_below(j); i < M; i += ALONG) y[i] -= amount * scale * column[i];
    return head - amount;
  };
  FOR_GROUP_MATRICES(m) {
    real *a = matrices + m * M * N, *q = out + m * M * N;
    ROLLED
    for (int j = 0; j < N; ++j) {
      const real* column = a + j * M;
      const real head = column[j], below = dot_below(j, column, column), length = mw::sqrt(head * head + below);
      const real pivot = head < 0 ? length : -length;
      const real weight = below == 0 ? 0 : (pivot - head) / pivot, scale = below == 0 ? 0 : 1 / (head - pivot);
      if (Share::Group::lane() == 0) weights[j] = weight, scales[j] = scale;
      ROLLED
      for (int c = j + 1 + across; c < N; c += ACROSS) reflect(j, column, weight, scale, a[c * M + j], a + c * M);
      Share::Group::sync();
    }
    ROLLED
    for (int c = across; c < N; c += ACROSS) {
      for (int i = first_below(c); i < M; i += ALONG) q[c * M + i] = 0;
      ROLLED
      for (int j = c; j >= 0; --j) {
        const real head = reflect(j, a + j * M, weights[j], scales[j], j == c, q + c * M);
        if (j % ALONG == along) q[c * M + j] = head;
      }
    }
    Share::Group::sync();
  }
}
