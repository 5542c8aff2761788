functions {
  vector compartments(real t, vector y, vector p) {
    real absorbed = p[1] * y[1];
    real exchanged = p[3] * y[2] - p[4] * y[3];
    return [-absorbed, absorbed - p[2] * y[2] - exchanged, exchanged]';
  }
}
data {
  int T, S;
  array[T] real times;
  vector[S] doses;
  array[S] vector[T] log_levels;
}
parameters {
  vector[4] log_rates;
  vector[4] log_spreads;
  array[S] vector[4] scores;
  real log_noise;
}
model {
  vector[4] spreads = exp(log_spreads);
  real noise = exp(log_noise);
  log_rates ~ normal(log([1, 0.3, 0.3, 0.2]'), 0.5);
  log_spreads ~ normal(log(0.25), 0.3);
  log_noise ~ normal(-2, 1);
  for (s in 1:S) {
    array[T] vector[3] amounts = ode_rk45_tol(compartments, [doses[s], 0, 0]', 0, times, 1e-6, 1e-6, 10000,
                                              exp(log_rates + spreads .* scores[s]));
    scores[s] ~ std_normal();
    log_levels[s] ~ normal(log(amounts[:, 2]), noise);
  }
}
