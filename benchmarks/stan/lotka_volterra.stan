functions {
  vector predators(real t, vector y, vector p) {
    return [(p[1] - p[2] * y[2]) * y[1], (p[4] * y[1] - p[3]) * y[2]]';
  }
}
data {
  int T;
  array[T] real times;
  array[T + 1] vector[2] log_counts;
}
parameters {
  vector[4] log_rates;
  vector[2] log_first;
  vector[2] log_noise;
}
model {
  vector[2] noise = exp(log_noise);
  array[T] vector[2] sizes = ode_rk45_tol(predators, exp(log_first), 0, times, 1e-6, 1e-6, 10000, exp(log_rates));
  log_rates ~ normal(log([1, 0.05, 1, 0.05]'), 0.5);
  log_first ~ normal(log(10), 1);
  log_noise ~ normal(-1, 1);
  log_counts[1] ~ normal(log_first, noise);
  for (k in 1:T) log_counts[k + 1] ~ normal(log(sizes[k]), noise);
}
