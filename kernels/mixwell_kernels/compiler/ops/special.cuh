// Elementwise functions that generated code calls, beyond those of the C library.
#pragma once
#include "runtime/math.cuh"

namespace mw {

// sigmoid and softplus of one argument share their exponential.
template <class T> MW_INLINE T sigmoid(T x) {
  T small = fast_exp(-abs(x)), large = fast_reciprocal(1 + small);
  return x >= 0 ? large : small * large;
}

template <class T> MW_INLINE T softplus(T x) {
  T small = fast_exp(-abs(x));
#ifdef __CUDACC__
  // The series keeps the relative accuracy that the quick logarithm loses near 1.
  if constexpr (sizeof(T) == 4)
    return max(x, 0.f) + (small < 0.003f ? small * (1 - 0.5f * small) : fast_log(1 + small));
#endif
  return max(x, T(0)) + log1p(small);
}

template <class T> MW_INLINE T larger(T x, T y) { return x > y || x != x ? x : y; }
template <class T> MW_INLINE T indicator(bool condition) { return condition ? T(1) : T(0); }

// The log of the normal distribution function. Far to the left, where erfc underflows in float, this
// is the asymptotic series (Abramowitz and Stegun 26.2.12).
template <class T> MW_INLINE T log_ndtr(T x) {
  if (x < -12) {
    T s = 1 / (x * x), series = s * (-1 + s * (3 + s * (-15 + s * (105 + s * (-945 + s * 10395)))));
    return T(-0.5) * x * x - log(-x) - T(LOG_2PI / 2) + log1p(series);
  }
  T tail = erfc(abs(x) * T(0.7071067811865476)) / 2;
  return x < 0 ? log(tail) : log1p(-tail);
}

// The derivative of log_ndtr, given its value. Far to the left the two would cancel.
template <class T> MW_INLINE T log_ndtr_slope(T x, T value) {
  if (x < -12) {
    T s = 1 / (x * x);
    return -x / (1 + s * (-1 + s * (3 + s * (-15 + s * (105 + s * (-945 + s * 10395))))));
  }
  return fast_exp(T(-0.5) * x * x - value - T(LOG_2PI / 2));
}

// exp(x^2) erfc(x). The C library has none; past 25 this is the asymptotic series (A&S 7.1.23).
#ifdef __CUDACC__
MW_INLINE float erfcx(float x) { return ::erfcxf(x); }
MW_INLINE double erfcx(double x) { return ::erfcx(x); }
#else
template <class T> MW_INLINE T erfcx(T argument) {
  const double x = argument, s = 0.5 / (x * x);
  if (!(x > 25)) return T(exp(x * x) * erfc(x));
  return T((1 + s * (-1 + s * (3 + s * (-15 + s * (105 + s * (-945 + s * 10395)))))) / (x * sqrt(PI)));
}
#endif

// Recurrence up to 10, then the asymptotic series (Abramowitz and Stegun 6.3.18 and 6.4.12).
template <class T> MW_INLINE T digamma(T x) {
  T sum = 0;
  if (x <= 0) {
    if (x == floor(x)) return x == 0 ? -infinity<T>() : not_a_number<T>();
    T angle = T(PI) * (x - floor(x));
    sum = -T(PI) * cos(angle) / sin(angle), x = 1 - x;
  }
  for (; x < 10; x += 1) sum -= fast_reciprocal(x);
  T r = fast_reciprocal(x), s = r * r;
  T series = T(1. / 12) - s * (T(1. / 120) - s * (T(1. / 252) - s * (T(1. / 240) - s * (T(1. / 132) - s * T(691. / 32760)))));
  return sum + log(x) - r / 2 - s * series;
}

template <class T> MW_INLINE T trigamma(T x) {
  T reflected = 0, sign = 1, sum = 0;
  if (x <= 0) {
    T sine = sin(T(PI) * (x - floor(x)));
    reflected = T(PI * PI) / (sine * sine), sign = -1, x = 1 - x;
  }
  for (; x < 10; x += 1) sum += fast_reciprocal(x * x);
  T r = fast_reciprocal(x), s = r * r;
  T series = T(1. / 6) - s * (T(1. / 30) - s * (T(1. / 42) - s * (T(1. / 30) - s * T(5. / 66))));
  return reflected + sign * (sum + r + s / 2 + r * s * series);
}

}  // namespace mw
