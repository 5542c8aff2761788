data { int N; vector[N] y; vector[N] x; array[N] int g; }
transformed data {
  array[N] int J_lag;
  for (n in 1:N) J_lag[n] = n % 8 == 0 ? 0 : min(n % 8, 2);
}
parameters { real b; vector[2] ar; vector[1] ma; real<lower=0> sigma; }
model {
  matrix[N, 2] Err = rep_matrix(0, N, 2);
  vector[N] err;
  vector[N] mu = b * x;
  for (n in 1:N) {
    mu[n] += Err[n, 1:1] * ma;
    err[n] = y[n] - mu[n];
    for (i in 1:J_lag[n]) Err[n + 1, i] = err[n + 1 - i];
    mu[n] += Err[n, 1:2] * ar;
  }
  target += normal_lpdf(y | mu, sigma);
}
