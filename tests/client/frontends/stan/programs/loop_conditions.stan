data { int N; vector[N] x; vector[N] y; array[N] int censored; }
parameters { real a; real b; real cut; }
transformed parameters {
  vector[N] mu;
  for (n in 1:N) {
    if (n > 1 && x[n - 1] > 0) mu[n] = a * log(x[n - 1]);
    else if (x[n] < cut) mu[n] = b * sqrt(cut - x[n]);
    else mu[n] = n % 3 == 0 ? a : -b;
  }
}
model {
  for (n in 1:N) {
    if (censored[n] == 2) continue;
    if (n > 20) break;
    target += normal_lpdf(y[n] | mu[n], mu[n] > 0 ? 1 + mu[n] : 1);
  }
}
