data { int N; vector[N] x; vector[N] y; int K; matrix[N, K] X; }
transformed data {
  array[6] real points = to_array_1d(x[1:6]);
  array[6] vector[K] places;
  for (n in 1:6) places[n] = X[n]';
}
parameters { real<lower=0> sigma; real<lower=0> rho; array[K] real<lower=0> scales; }
transformed parameters {
  matrix[6, 6] S = gp_exp_quad_cov(places, sigma, scales) + gp_matern32_cov(points, sigma, rho) + gp_matern52_cov(places, sigma, rho)
                   + gp_exponential_cov(points, sigma, rho) + gp_periodic_cov(points, sigma, rho, scales[1]) + gp_dot_prod_cov(places, sigma);
  matrix[6, 2] across = gp_exp_quad_cov(points, {0.1, 0.5}, sigma, rho) + gp_matern32_cov(places, {X[7]', X[8]'}, sigma, scales);
}
model { target += multi_normal_cholesky_lpdf(y[1:6] | across[:, 2], cholesky_decompose(S)); }
