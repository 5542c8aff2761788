// Solves in branches, in recurrences, and with equations that differ between subjects.
functions {
  vector infusion(real t, vector u, real k, real rate, int is_on) {
    vector[2] du = [-k * u[1], k * u[1] - u[2]]';
    if (is_on) du[1] += rate;
    return du;
  }
  vector pulses(real t, vector u, real k, real dose, int count) {
    real input = 0;
    for (i in 1:count) input += exp(-square(t - i));
    return dose > 0 ? dose * input - k * u : -u;
  }
  vector peaked(real t, vector u, real width) {
    return exp(normal_lpdf(t | 0.5, width)) - u;
  }
  vector explosive(real t, vector u, real k) {
    return -k * u .* u;
  }
}
data {
  int N;
  int J;
  vector[N] x;
  vector[N] y_unit;
  array[N] int y_bin;
  array[N] int g;
  array[J] int sizes;
}
parameters {
  vector<lower=0>[J] k;
  real lag;
}
transformed parameters {
  vector[N] by_event;
  vector[N] by_subject;
  vector[6] by_kind;
  vector[6] lagged = zeros_vector(6);
  {
    vector[2] u;
    int before = 0;
    // The clock starts again at every sixth event, where no solve runs.
    for (n in 1:N) {
      if (n % 6 == 1) u = [1, 0]';
      else u = ode_rk45_tol(infusion, u, (n - 2) % 6, {(n - 1) % 6}, 1e-10, 1e-10, 10000, k[g[n]], x[n], y_bin[n])[1];
      by_event[n] = u[2];
    }
    for (j in 1:J) {
      vector[2] v = [1, 0]';
      for (i in 1:sizes[j]) {
        v = ode_rk45_tol(infusion, v, 0, {y_unit[before + i]}, 1e-10, 1e-10, 10000, k[j], x[j], y_bin[j])[1];
        by_subject[before + i] = v[2];
      }
      before += sizes[j];
    }
  }
  for (n in 1:6) {
    by_kind[n] = ode_rk45_tol(pulses, [1]', 0, {2}, 1e-10, 1e-10, 10000, k[g[n]], x[n], 1 + y_bin[n])[1, 1];
  }
  for (n in 1:6) {
    if (y_unit[n] > lag) lagged[n] = ode_rk45_tol(explosive, [1]', lag, {y_unit[n]}, 1e-10, 1e-10, 10000, k[1])[1, 1];
  }
}
model {
  target += x' * (by_event + 2 * by_subject) + x[1:6]' * (by_kind + 2 * lagged);
  if (lag > 0) target += ode_rk45_tol(explosive, [1]', 0, {100}, 1e-10, 1e-10, 10000, lag)[1, 1];
  target += ode_rk45_tol(peaked, [1]', 0, {1}, 1e-10, 1e-10, 10000, lag + 0.9)[1, 1];
}
