data { int T; vector[T] series; }
parameters { real<lower=0, upper=1> alpha; real<lower=0, upper=1> gamma; vector[4] first; }
transformed parameters {
  vector[T + 4] season;
  real level = series[1];
  vector[T] smoothed;
  season[1:4] = first;
  for (t in 1:T) {
    level = alpha * (series[t] - season[t]) + (1 - alpha) * level;
    season[t + 4] = gamma * tanh(series[t] - level) + (1 - gamma) * season[t];
  }
  smoothed[T] = level;
  for (back in 1:T - 1) smoothed[T - back] = 0.5 * smoothed[T - back + 1] + season[T - back];
}
model { target += -dot_self(series - smoothed); }
