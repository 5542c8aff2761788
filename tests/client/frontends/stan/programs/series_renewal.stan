data { int T; vector[T] series; }
transformed data { vector[T] delay = exp(-0.3 * linspaced_vector(T, 1, T)); }
parameters { vector<lower=0>[2] growth; }
transformed parameters {
  array[2] vector[T] cases;
  for (region in 1:2) {
    cases[region, 1:2] = [1, growth[region]]';
    for (t in 3:T) {
      real pressure = 0;
      for (past in 1:t - 1) pressure += cases[region, past] * delay[t - past];
      cases[region, t] = 0.3 * growth[region] * pressure / (1 + 0.01 * sum(cases[region, 1:t - 1]));
    }
  }
}
model { for (region in 1:2) target += normal_lpdf(series | log(cases[region]), 1); }
