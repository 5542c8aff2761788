data { int N; vector[N] y; }
parameters { real<lower=0> rho; vector[N] z; }
model {
  vector[N] frequencies = linspaced_vector(N, 1, 120);
  target += normal_lpdf(y | sqrt(rho * exp(-0.5 * square(rho * frequencies))) .* z, 1);
}
