parameters { real m; real<lower=0> s; }
model { target += std_normal_lpdf(m) + exponential_lpdf(s | 1); }
/* Stan 2.39 draws wrongly from loglogistic with an integer shape, and from hypergeometric with unequal groups. */
generated quantities {
  array[26] real random_reals = {
    normal_rng(m, s), std_normal_rng(), student_t_rng(3, m, s), cauchy_rng(m, s), double_exponential_rng(m, 2 * s),
    logistic_rng(m, 2 * s), gumbel_rng(m, 2 * s), exp_mod_normal_rng(m, s, 0.4), skew_normal_rng(m, 2 * s, -3),
    skew_double_exponential_rng(m, 2 * s, 0.2), lognormal_rng(m, s), chi_square_rng(3 * s), inv_chi_square_rng(3 * s),
    scaled_inv_chi_square_rng(3, 2 * s), exponential_rng(3 * s), gamma_rng(2, 3 * s), inv_gamma_rng(2, 3 * s),
    weibull_rng(2, 3 * s), frechet_rng(2, 3 * s), rayleigh_rng(2 * s), loglogistic_rng(2 * s, 3.0), pareto_rng(2 * s, 3),
    pareto_type_2_rng(m, 2 * s, 3), beta_rng(2, 4 * s) + beta_proportion_rng(0.2, 5 * s), von_mises_rng(m - 2, 2 * s), uniform_rng(m, 3)
  };
  array[12] int random_counts = {
    bernoulli_rng(0.3), bernoulli_logit_rng(m - 1), binomial_rng(20, 0.3), beta_binomial_rng(20, 2, 4 * s),
    hypergeometric_rng(16, 15, 15), poisson_rng(5 * s), poisson_log_rng(m + 2), neg_binomial_rng(3, 0.4 * s),
    neg_binomial_2_rng(6 * s, 2), neg_binomial_2_log_rng(m + 2, 2), beta_neg_binomial_rng(6, 4, 3 * s), discrete_range_rng(-2, 7)
  };
  int random_rank = yule_simon_rng(1 + s);
  array[3] real random_vectorised = normal_rng([m, 5, 9], s);
}
