data { int N; int K; int J; matrix[N, K] X; vector[N] y; array[N] int g; }
parameters { vector[K] beta; vector[J] a; real<lower=0> sigma; }
model {
  real mu;
  real lp = 0;
  vector[J] totals = rep_vector(0, J);
  vector[K] terms;
  for (n in 1:N) {
    mu = a[g[n]];
    for (k in 1:K) {
      terms[k] = X[n, k] * beta[k];
      mu = mu + terms[k];
    }
    lp = lp + normal_lpdf(y[n] | mu, sigma) - 0.1 * max(terms);
    totals[g[n]] += mu;
  }
  target += lp + mu + terms[2] - dot_self(totals) / 20;
}
