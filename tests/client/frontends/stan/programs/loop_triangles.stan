data { int N; vector[N] x; vector[N] y; }
parameters { real<lower=0> rho; real<lower=0> eta; }
model {
  matrix[N, N] S;
  vector[N] before = rep_vector(0, N);
  for (i in 1:N) {
    S[i, i] = eta + 0.5;
    for (j in i + 1:N) {
      S[i, j] = eta * exp(-rho * square(x[i] - x[j]));
      S[j, i] = S[i, j];
    }
  }
  for (i in 1:N) for (j in 1:i - 1) before[i] += x[j] * exp(-rho * (i - j));
  target += multi_normal_lpdf(y | before, S);
}
