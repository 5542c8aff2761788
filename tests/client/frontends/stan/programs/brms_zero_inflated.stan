functions {
  real inflated_lpmf(int y, real eta, real phi, real zi) {
    if (y == 0) {
      return log_sum_exp(bernoulli_logit_lpmf(1 | zi), bernoulli_logit_lpmf(0 | zi) + neg_binomial_2_log_lpmf(0 | eta, phi));
    } else {
      return bernoulli_logit_lpmf(0 | zi) + neg_binomial_2_log_lpmf(y | eta, phi);
    }
  }
  real hurdle_lpmf(int y, real lambda, real hu) {
    if (y == 0) return bernoulli_lpmf(1 | hu);
    return bernoulli_lpmf(0 | hu) + poisson_lpmf(y | lambda) - log1m_exp(-lambda);
  }
}
data { int N; int K; matrix[N, K] X; array[N] int y_count; vector[N] y_unit; }
parameters { vector[K] b; vector[K] b_zi; real<lower=0> shape; real<lower=0, upper=1> hu; }
model {
  vector[N] mu = X * b;
  vector[N] zi = X * b_zi;
  for (n in 1:N) target += y_unit[n] * inflated_lpmf(y_count[n] | mu[n], shape, zi[n]) + hurdle_lpmf(y_count[n] | exp(mu[n]), hu);
}
generated quantities {
  vector[N] log_lik;
  for (n in 1:N) log_lik[n] = inflated_lpmf(y_count[n] | X[n] * b, shape, X[n] * b_zi);
}
