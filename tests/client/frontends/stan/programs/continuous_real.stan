data { int N; vector[N] y; vector[N] x; }
parameters { real m; real<lower=0> s; real<lower=0> a; real<lower=0, upper=1> p; }
transformed parameters {
  vector[N] z = y + 0.1 * m;
  array[11] real densities = {
    normal_lpdf(z | m * x, s), std_normal_lpdf(z), student_t_lpdf(z | a + 1, m, s), cauchy_lpdf(z | m, s),
    double_exponential_lpdf(z | m, s), logistic_lpdf(z | m, s), gumbel_lpdf(z | m, s),
    exp_mod_normal_lpdf(z | m, s, a), skew_normal_lpdf(z | m, s, 3 * a - 2),
    skew_double_exponential_lpdf(z | m, s, p), von_mises_lpdf(z | m, a) + uniform_lpdf(z | m - 9, s + 9)
  };
  array[10] real tails = {
    normal_lcdf(z | m, s) - normal_lccdf(z | m, 2 * s), std_normal_cdf(m), logistic_cdf(z[1:2] | m, s),
    student_t_lcdf(z | a + 1, m, s) + student_t_lccdf(z | 4, m, s), cauchy_lcdf(z | m, s),
    double_exponential_lcdf(z | m, s) + logistic_lccdf(z | m, s), gumbel_lcdf(z | m, s) + gumbel_lccdf(z | m, s),
    exp_mod_normal_lcdf(z | m, s, a), skew_normal_lcdf(z | m, 2 * s, 2 * m) + skew_normal_lccdf(z | m, 4 * s, a),
    uniform_lccdf(z | m - 9, s + 9) + cauchy_lccdf(z | m, s)
  };
}
model { target += sum(densities) + sum(tails); }
