// Bessel functions, quantiles, and the incomplete gamma and beta functions with their slopes.
// All work in double: they iterate, and their terms cancel.
#pragma once
#include "compiler/ops/special.cuh"

namespace mw {

// exp(-|x|) I_order(x), for order 0 or 1 (Abramowitz and Stegun 9.6.10 and 9.7.1).
MW_NOINLINE double scaled_bessel(int order, double x) {
  const double size = abs(x);
  double term = 1, sum = 1;
  if (size < 20) {
    for (int k = 1; term > 1e-17 * sum; ++k) sum += term *= 0.25 * x * x / (k * (k + order));
    return sum * exp(-size) * (order ? x / 2 : 1);
  }
  for (int k = 1; k < 30 && abs(term) > 1e-17; ++k)
    sum += term *= ((2 * k - 1) * (2 * k - 1) - 4 * order) / (8 * k * size);
  return (order && x < 0 ? -sum : sum) / sqrt(2 * PI * size);
}

// The normal quantile: Newton's method on the logarithm of the tail, from A&S 26.2.22.
MW_NOINLINE double normal_quantile(double p) {
  if (p == 0 || p == 1) return p ? infinity<double>() : -infinity<double>();
  const double target = log(p < 0.5 ? p : 1 - p), t = sqrt(-2 * target);
  double x = (2.30753 + 0.27061 * t) / (1 + t * (0.99229 + 0.04481 * t)) - t;
  for (int turn = 0; turn < 3; ++turn) {
    const double at = log_ndtr(x);
    x -= (at - target) * exp(at + 0.5 * x * x + LOG_2PI / 2);
  }
  return p < 0.5 ? x : -x;
}

MW_NOINLINE double inverse_erf(double y) {
  double x = -normal_quantile((1 - abs(y)) / 2) * 0.7071067811865476;
  if (abs(y) < 0.5) x -= (erf(x) - abs(y)) * exp(x * x) * 0.886226925452758;  // 1 - |y| lost digits
  return y < 0 ? -x : x;
}

// A number with its derivative in one parameter.
struct Dual {
  double value, slope;
  MW_INLINE Dual(double v, double s = 0) : value(v), slope(s) {}
};
MW_INLINE Dual operator+(Dual x, Dual y) { return {x.value + y.value, x.slope + y.slope}; }
MW_INLINE Dual operator-(Dual x, Dual y) { return {x.value - y.value, x.slope - y.slope}; }
MW_INLINE Dual operator*(Dual x, Dual y) { return {x.value * y.value, x.slope * y.value + x.value * y.slope}; }
MW_INLINE Dual operator/(Dual x, Dual y) {
  const double inverse = 1 / y.value, ratio = x.value * inverse;
  return {ratio, (x.slope - ratio * y.slope) * inverse};
}
MW_INLINE Dual dual_exp(Dual x) { return Dual(1, x.slope) * exp(x.value); }
MW_INLINE Dual dual_lgamma(Dual x) { return {lgamma(x.value), x.slope ? x.slope * digamma(x.value) : 0}; }

// b(0) + a(1) / (b(1) + a(2) / ...) by Lentz's method; NaN if it has not settled.
template <class A, class B> MW_INLINE Dual continued_fraction(A a, B b) {
  Dual result = b(0), c = result, d = 0;
  for (int n = 1; n < 20000; ++n) {
    const Dual top = a(n), bottom = b(n);
    c = bottom + top / c, d = 1 / (bottom + top * d);
    const Dual change = c * d;
    result = result * change;
    const double slope_scale = 1 + abs(result.slope / result.value);
    if (!(abs(change.value - 1) > 1e-15 || abs(change.slope) > 1e-14 * slope_scale)) return result;
  }
  return {not_a_number<double>(), not_a_number<double>()};
}

// P(a, x), or Q(a, x) if `upper`. Whichever is smaller comes from its fraction (DLMF 8.9.1 and 8.9.2).
MW_NOINLINE Dual incomplete_gamma(Dual a, double x, bool upper) {
  if (!(a.value > 0 && x >= 0)) return {not_a_number<double>(), not_a_number<double>()};
  const bool beyond = x > a.value + 0.5;  // at a + 1 the other fraction would divide by zero
  Dual tail = 0;
  if (x > 0 && is_finite(x)) {
    const Dual fraction =
        beyond ? continued_fraction([=](int n) { return n * (a - n); }, [=](int n) { return x + (2 * n + 1) - a; })
               : continued_fraction([=](int n) { return n % 2 ? (a + n / 2) * -x : Dual(n / 2 * x); },
                                    [=](int n) { return a + n; });
    tail = dual_exp(a * log(x) - x - dual_lgamma(a)) / fraction;
  }
  return beyond == upper ? tail : 1 - tail;
}

// I_x(a, b), by DLMF 8.17.22 on the side where that converges quickly.
MW_NOINLINE Dual incomplete_beta(Dual first, Dual second, double at) {
  if (!(first.value > 0 && second.value > 0 && at >= 0 && at <= 1))
    return {not_a_number<double>(), not_a_number<double>()};
  if (at == 0 || at == 1) return at;
  const bool beyond = at > (first.value + 1) / (first.value + second.value + 2);
  const Dual a = beyond ? second : first, b = beyond ? first : second;
  const double x = beyond ? 1 - at : at;
  const auto top = [=](int n) {
    const int m = n / 2;
    return (n % 2 ? (a + m) * (a + b + m) * -x : m * (b - m) * x) / ((a + (n - 1)) * (a + n));
  };
  const Dual peak = first * log(at) + second * log1p(-at) + dual_lgamma(a + b) - dual_lgamma(a) - dual_lgamma(b);
  const Dual tail = dual_exp(peak) / (a * continued_fraction(top, [](int) { return Dual(1); }));
  return beyond ? 1 - tail : tail;
}

}  // namespace mw
