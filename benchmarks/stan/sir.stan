functions {
  vector epidemic(real t, vector y, real contact, real recovery, real population) {
    real infections = contact * y[1] * y[2] / population;
    return [-infections, infections - recovery * y[2], recovery * y[2]]';
  }
}
data {
  int T;
  array[T] real times;
  real population;
  array[T] int cases;
}
parameters {
  vector[2] log_rates;
  real log_first;
  real log_dispersion;
}
model {
  real first = exp(log_first);
  array[T] vector[3] sizes = ode_rk45_tol(epidemic, [population - first, first, 0]', 0, times, 1e-6, 1e-6, 10000,
                                          exp(log_rates[1]), exp(log_rates[2]), population);
  log_rates ~ normal(log([0.6, 0.2]'), 0.5);
  log_first ~ normal(1, 1);
  log_dispersion ~ normal(3, 1);
  cases ~ neg_binomial_2(sizes[:, 2], exp(log_dispersion));
}
