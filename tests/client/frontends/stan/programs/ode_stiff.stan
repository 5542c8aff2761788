functions {
  vector kinetics(real t, vector y, vector k) { return [-k[1] * y[1] + 50 * y[2], k[1] * y[1] - (50 + k[2]) * y[2]]'; }
  array[] real decay(real t, array[] real y, array[] real theta, array[] real x_r, array[] int x_i) {
    return {-theta[1] * y[1] * x_r[1] / x_i[1]};
  }
}
parameters { vector<lower=0>[2] k; real<lower=0> start; }
transformed parameters {
  array[2] vector[2] y = ode_bdf(kinetics, [start, 0.1]', 0, {1.0, 5.0}, k);
  array[2, 1] real z = integrate_ode_rk45(decay, {start}, 0, {1.0, 2.0}, {k[1]}, {3.0}, {4}, 1e-10, 1e-10, 1e4);
}
model { target += log(y[1, 2]) + y[2, 1] + z[2, 1]; }
