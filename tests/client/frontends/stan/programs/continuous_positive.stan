data { int N; vector[N] y_pos; vector[N] y_unit; }
parameters { real m; real<lower=0> a; real<lower=0> b; }
transformed parameters {
  vector[N] z = y_pos * exp(0.1 * m);
  array[15] real densities = {
    lognormal_lpdf(z | m, a), chi_square_lpdf(z | a), inv_chi_square_lpdf(z | a), exponential_lpdf(z | a),
    scaled_inv_chi_square_lpdf(z | a, b), gamma_lpdf(z | a, b), inv_gamma_lpdf(z | a, b), weibull_lpdf(z | a, b),
    frechet_lpdf(z | a, b), rayleigh_lpdf(z | a), loglogistic_lpdf(z | a, b), pareto_lpdf(z | a / 100, b),
    pareto_type_2_lpdf(z | -a, b, exp(m)), beta_lpdf(y_unit | a, b), beta_proportion_lpdf(y_unit | inv_logit(m), b)
  };
  array[9] real tails = {
    lognormal_lcdf(z | m, a) + exponential_lcdf(z | a), chi_square_lccdf(z | a) + inv_chi_square_lcdf(z | a),
    scaled_inv_chi_square_lccdf(z | a, b), gamma_lcdf(z | a, b) + inv_gamma_lccdf(z | a, b),
    weibull_lcdf(z | a, b) + frechet_lccdf(z | a, b), rayleigh_lcdf(z | a) + loglogistic_cdf(z[1] | a, b),
    pareto_lcdf(z | a / 100, b), pareto_type_2_lccdf(z | -a, b, exp(m)),
    beta_lcdf(y_unit | a, b) + beta_proportion_lccdf(y_unit | inv_logit(m), b)
  };
}
model { target += sum(densities) + sum(tails); }
