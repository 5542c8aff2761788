data { int T; vector[T] series; }
parameters { vector[2] phi; vector[2] theta; real<lower=0> sigma; }
transformed parameters {
  vector[T] shock;
  for (t in 1:T) {
    real expected = 0;
    for (lag in 1:min(t - 1, 2)) expected += phi[lag] * series[t - lag] + theta[lag] * shock[t - lag];
    shock[t] = series[t] - expected;
  }
}
model { target += normal_lpdf(shock | 0, sigma); }
