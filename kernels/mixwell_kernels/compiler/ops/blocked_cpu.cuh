// See blocked.cuh.
#pragma once

MW_INLINE void fill(real* to, int count, real value) {
  for (int i = 0; i < count; ++i) to[i] = value;
}

MW_NOINLINE void blocked_cholesky(real* a, real*, int count, int n) {
  for (int matrix = 0; matrix < count; ++matrix, a += n * n) {
    int failed = 0;
    mw::blas(mw::Blas::potrf, 'L', n, a, n, &failed);
    for (int j = 1; j < n; ++j) fill(a + j * n, j, 0);
    if (failed) fill(a, n * n, mw::not_a_number<real>());
  }
}

// In place, by halves: OpenBLAS's own routine takes twice as long. Returns whether it is singular.
inline bool invert_triangle(real* w, int n, int pitch) {
  if (int singular = 0; n <= 24) return mw::blas(mw::Blas::trtri, 'L', 'N', n, w, pitch, &singular), singular;
  const int half = (n / 2 + 7) / 8 * 8, rest = n - half;
  real *const below = w + half, *const last = below + half * pitch;
  if (invert_triangle(w, half, pitch) || invert_triangle(last, rest, pitch)) return true;
  mw::blas(mw::Blas::trmm, 'R', 'L', 'N', 'N', rest, half, real(-1), w, pitch, below, pitch);
  mw::blas(mw::Blas::trmm, 'L', 'L', 'N', 'N', rest, half, real(1), last, pitch, below, pitch);
  return false;
}

MW_NOINLINE void invert_triangles(real* w, Matrices all, int count, int n) {
  for (int matrix = 0; matrix < count; ++matrix, w += n * n) {
    const Matrices a = all.number(matrix);
    for (int j = 0; j < n; ++j) {
      fill(w + j * n, j, 0);
      for (int i = j; i < n; ++i) w[j * n + i] = a(i, j);
    }
    if (invert_triangle(w, n, n)) fill(w, n * n, mw::not_a_number<real>());
  }
}

MW_NOINLINE void square_triangles(real* out, const real* w, int count, int n) {
  __builtin_memcpy(out, w, sizeof(real) * count * n * n);
  for (int matrix = 0; matrix < count; ++matrix, out += n * n) {
    int unused = 0;
    mw::blas(mw::Blas::lauum, 'L', n, out, n, &unused);
    for (int j = 1; j < n; ++j)
      for (int i = 0; i < j; ++i) out[j * n + i] = out[i * n + j];
  }
}

// LAPACK sees the transpose, which has the same determinant and the transposed inverse.
MW_NOINLINE void blocked_invert(real* a, real* notes, real* spare, int count, int n) {
  for (int matrix = 0; matrix < count; ++matrix, a += n * n, notes += n + 3) {
    int *pivots = reinterpret_cast<int*>(notes + 3), singular = 0;
    mw::blas(mw::Blas::getrf, n, n, a, n, pivots, &singular);
    double size = 0, sign = 1;
    for (int k = 0; k < n; ++k) {
      size += mw::log(double(mw::abs(a[k * n + k])));
      sign *= (a[k * n + k] < 0) == (pivots[k] == k + 1) ? -1 : 1;
    }
    notes[0] = real(size), notes[1] = real(singular ? 0 : sign);
    if (singular) fill(a, n * n, mw::not_a_number<real>());
    else mw::blas(mw::Blas::getri, n, a, n, pivots, spare, 32 * n, &singular);
  }
}
