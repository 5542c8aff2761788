functions {
  real twice(real x);
  real scaled(real x) { return twice(x) + 1; }
  real scaled(int n) { return n / 2; }
  vector scaled(vector x) { return 3 * x; }
  real twice(real x) { return 2 * x; }
  real power_of(real x, int n) {
    if (n == 0) return 1;
    return n % 2 ? x * power_of(x, n - 1) : square(power_of(x, n %/% 2));
  }
  int first_above(data vector x, real level) {
    for (n in 1:size(x)) if (x[n] > level) return n;
    return 0;
  }
  real tent_lpdf(real y, real centre) { return -abs(y - centre); }
  real tally_lpmf(array[] int y, real rate) { return poisson_lpmf(y | rate); }
  void prior_lp(vector v, real scale) {
    target += normal_lpdf(v | 0, scale);
    if (scale < 1) return;
    target += sum(v);
  }
  real exp_jacobian(real x) {
    jacobian += x;
    return exp(x);
  }
}
data { int N; vector[N] x; array[N] int y_count; }
parameters { real a; vector[2] v; }
transformed parameters { real rate = exp_jacobian(a); }
model {
  prior_lp(v, 0.5);
  prior_lp(v, 2);
  target += scaled(a) + scaled(7) + scaled(v)[2] + power_of(a, 5) + x[first_above(x, 0.5)] * a;
  target += tent_lpdf(a | v[1]) + tally_lpmf(y_count | rate);
}
