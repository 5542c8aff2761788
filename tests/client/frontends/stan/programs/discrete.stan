data { int N; vector[N] x; array[N] int y_bin; array[N] int y_count; array[N] int trials, y_cat; }
parameters { real m; real<lower=0> a; real<lower=0> b; real<lower=0, upper=1> p; }
transformed parameters {
  array[13] real masses = {
    bernoulli_lpmf(y_bin | p), bernoulli_logit_lpmf(y_bin | m * x), binomial_lpmf(y_count | trials, p),
    binomial_logit_lpmf(y_count | trials, m * x), beta_binomial_lpmf(y_count | trials, a, b),
    hypergeometric_lpmf(2 | 5, 7, 9), poisson_lpmf(y_count | a), poisson_log_lpmf(y_count | m * x),
    neg_binomial_lpmf(y_count | a, b), neg_binomial_2_lpmf(y_count | a, b),
    neg_binomial_2_log_lpmf(y_count | m * x, b), beta_neg_binomial_lpmf(y_count | 3 * p, a, b),
    discrete_range_lpmf(y_count | -1, trials)
  };
  array[6] real tails = {
    bernoulli_lcdf(y_bin | p) + bernoulli_lccdf(0 | p), binomial_lcdf(y_count | trials, p) + binomial_lccdf(y_count | trials, p),
    beta_binomial_lcdf(y_count | trials, a, b), poisson_lcdf(y_count | 3 * a) + poisson_lccdf(y_count | 3 * a),
    neg_binomial_lcdf(y_count | a, b) + neg_binomial_2_lccdf(y_count | 3 * a, b), discrete_range_lcdf(y_count | -1, trials)
  };
}
model { target += sum(masses) + sum(tails) + yule_simon_lpmf(y_cat | a) + yule_simon_lcdf(y_cat | b); }
