functions {
  real wait_lpdf(real y, real rate) { return log(rate) - rate * y; }
  real wait_lcdf(real y, real rate) { return log1m_exp(-rate * y); }
  real wait_lccdf(real y, real rate) { return -rate * y; }
}
data { int N; vector[N] y; vector[N] x; vector[N] y_pos; array[N] int y_count; array[N] int y_cat; }
parameters { real mu; real<lower=0> sigma; real<upper=min(y)> low; }
model {
  y ~ normal(mu * x, sigma) T[low, 5];
  y ~ student_t(3 + sigma, mu, sigma) T[, 4];
  mu ~ cauchy(x, 2) T[-3, ];
  y_cat ~ poisson(sigma) T[1, ];
  for (n in 1:N) {
    y_pos[n] ~ wait(sigma) T[0.01, 20];
    y_pos[n] ~ wait(2 * sigma) T[0.01, ];
    y_pos[n] ~ gamma(1 + sigma, 2) T[, 20];
    y_count[n] ~ neg_binomial_2(3 * sigma, 2) T[0, 30];
    y_cat[n] ~ binomial(6, inv_logit(mu)) T[1, 4];
  }
}
