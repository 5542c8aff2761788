// The discrete Lyapunov equation X = A X A' + Q, through the complex Schur form A = U T U* (Kitagawa 1977).
//
// Summing the series Q + A Q A' + ... would be simpler. But that needs a stable A, and the modelling libraries
// give the solution for any A that has one, so the density would differ from theirs.
#pragma once
#include "compiler/ops/groups.cuh"

struct Complex {
  real re, im;
  MW_INLINE Complex conjugate() const { return {re, -im}; }
  MW_INLINE real squared_size() const { return re * re + im * im; }
  MW_INLINE real rough_size() const { return mw::abs(re) + mw::abs(im); }
  MW_INLINE Complex operator+(Complex y) const { return {re + y.re, im + y.im}; }
  MW_INLINE Complex operator-(Complex y) const { return {re - y.re, im - y.im}; }
  MW_INLINE Complex operator*(real y) const { return {re * y, im * y}; }
  MW_INLINE Complex operator*(Complex y) const { return {re * y.re - im * y.im, re * y.im + im * y.re}; }
  MW_INLINE Complex operator/(Complex y) const { return *this * y.conjugate() * (1 / y.squared_size()); }
  // One of the two square roots.
  MW_INLINE Complex root() const {
    const real larger = mw::sqrt((mw::sqrt(squared_size()) + mw::abs(re)) / 2), smaller = larger > 0 ? im / (2 * larger) : 0;
    return re >= 0 ? Complex{larger, smaller} : Complex{smaller, larger};
  }
};

// Rotates rows k and k + 1 of `t` so that (x, y) would become (length, 0), and then the columns of `t` and `u` to match.
// The rows are zero before column `left`, and the columns after row `bottom`. If `left` < k, (x, y) is that column.
template <class Share, int N> MW_INLINE void rotate_similarly(Complex* t, Complex* u, int k, int left, int bottom, Complex x, Complex y) {
  if (y.rough_size() == 0) return;
  const real size = x.rough_size() + y.rough_size();
  x = {x.re / size, x.im / size}, y = {y.re / size, y.im / size};  // so that the squares cannot underflow
  const real inverse = 1 / mw::sqrt(x.squared_size() + y.squared_size());
  const Complex c = x * inverse, s = y * inverse;
  Share::Group::sync();  // every member has read x and y
  Share::template each<N>([&](int j) {
    if (j < left) return;
    const Complex upper = t[k * N + j], lower = t[(k + 1) * N + j];
    t[k * N + j] = c.conjugate() * upper + s.conjugate() * lower;
    t[(k + 1) * N + j] = j == left && left < k ? Complex{0, 0} : c * lower - s * upper;
  });
  Share::template each<2 * N>([&](int i) {
    if (i > bottom && i < N) return;
    Complex* pair = (i < N ? t + i * N : u + (i - N) * N) + k;
    const Complex first = pair[0], second = pair[1];
    pair[0] = first * c + second * s, pair[1] = second * c.conjugate() - first * s.conjugate();
  });
}

// The eigenvalue of the 2 by 2 block that ends at `last` that is nearer to that entry.
template <int N> MW_INLINE Complex wilkinson_shift(const Complex* last) {
  const Complex half = (last[-N - 1] - last[0]) * real(0.5), root = (half * half + last[-1] * last[-N]).root();
  return last[0] + ((half * root.conjugate()).re > 0 ? half - root : half + root);
}

// Makes the upper triangle of `t` the Schur form, by QR steps with one shift. Returns whether they converged.
template <class Share, int N> MW_INLINE bool schur_form(Complex* t, Complex* u, real negligible) {
  constexpr int MAX_STEPS = 300;  // for one eigenvalue, which usually takes 3
  ROLLED
  for (int j = 0; j + 2 < N; ++j) {
    ROLLED
    for (int k = N - 2; k > j; --k) rotate_similarly<Share, N>(t, u, k, j, N - 1, t[k * N + j], t[(k + 1) * N + j]);
  }
  ROLLED
  for (int last = N - 1, steps = 0; last > 0;) {
    int first = last;
    while (first > 0 && t[first * N + first - 1].rough_size() > negligible) --first;
    if (first == last) {
      --last, steps = 0;
      continue;
    }
    if (++steps > MAX_STEPS) return false;
    const Complex* corner = t + last * N + last;
    // An odd shift now and then breaks the cycle of a seasonal model's matrix, which only permutes.
    const Complex shift = steps % 10 ? wilkinson_shift<N>(corner) : *corner + Complex{0.75, 0.375} * corner[-1].rough_size();
    ROLLED
    for (int k = first; k < last; ++k) {
      const int left = k > first ? k - 1 : k;
      const Complex x = k > first ? t[k * N + left] : t[k * N + k] - shift;
      rotate_similarly<Share, N>(t, u, k, left, mw::min(k + 2, last), x, t[(k + 1) * N + left]);
    }
  }
  return true;
}

// Replaces C by the Y with Y = T Y T* + C, one antidiagonal at a time, from the last. `w` gets Y T*.
template <class Share, int N> MW_INLINE void triangular_lyapunov(Complex* y, Complex* w, const Complex* t) {
  ROLLED
  for (int diagonal = 2 * N - 2; diagonal >= 0; --diagonal)
    Share::template each<N>([&](int i) {
      const int j = diagonal - i;
      if (j < 0 || j >= N) return;
      Complex right = {0, 0}, below = {0, 0};
      for (int k = j + 1; k < N; ++k) right = right + y[i * N + k] * t[j * N + k].conjugate();
      for (int k = i + 1; k < N; ++k) below = below + t[i * N + k] * w[k * N + j];
      const Complex own = t[i * N + i], other = t[j * N + j].conjugate();
      y[i * N + j] = (y[i * N + j] + own * right + below) / (Complex{1, 0} - own * other);
      w[i * N + j] = right + y[i * N + j] * other;
    });
}

// `solutions` holds each Q at first. `spare` has 8 * N * N reals for each group.
template <int BATCH, int N> ROUTINE void discrete_lyapunov(real* solutions, const real* matrices, real* spare) {
  using Share = Groups<BATCH, N <= 2 ? 1 : 4 * N>;
  constexpr int SIZE = N * N;
  Complex *t = reinterpret_cast<Complex*>(spare) + Share::index() * 4 * SIZE, *u = t + SIZE, *y = u + SIZE, *w = y + SIZE;
  auto fill = [](Complex* out, auto term) {
    Share::template each<SIZE>([&](int at) {
      Complex sum = {0, 0};
      ROLLED
      for (int k = 0; k < N; ++k) sum = sum + term(at / N, k, at % N);
      out[at] = sum;
    });
  };
  FOR_GROUP_MATRICES(m) {
    const real* a = matrices + m * SIZE;
    real* x = solutions + m * SIZE;
    const real scale = Share::template largest<SIZE>([&](int at) { return mw::abs(a[at]); });
    Share::template each<SIZE>([&](int at) { t[at] = {a[at], 0}, u[at] = {real(at / N == at % N), 0}; });
    const bool found = mw::is_finite(scale) && schur_form<Share, N>(t, u, scale * MACHINE_EPSILON);
    fill(w, [&](int i, int k, int j) { return u[k * N + j] * x[i * N + k]; });
    fill(y, [&](int i, int k, int j) { return u[k * N + i].conjugate() * w[k * N + j]; });
    triangular_lyapunov<Share, N>(y, w, t);
    fill(w, [&](int i, int k, int j) { return y[i * N + k] * u[j * N + k].conjugate(); });
    fill(y, [&](int i, int k, int j) { return u[i * N + k] * w[k * N + j]; });
    Share::template each<SIZE>([&](int at) { x[at] = found ? y[at].re : mw::not_a_number<real>(); });
  }
}
