functions {
  vector doses(real t, vector y, real absorption, array[] real rates, int power) {
    return [-absorption * y[1], absorption * y[1] - rates[1] * y[2] ^ power + rates[2] * sin(t)]';
  }
}
data { int J; vector[J] weights; }
parameters { vector<lower=0>[J] absorption; array[2] real<lower=0> rates; }
transformed parameters {
  array[J, 3] vector[2] levels;
  for (j in 1:J) {
    levels[j] = ode_rk45_tol(doses, [weights[j], 0]', 0, {0.5 * j, 2.5, 4}, 1e-10, 1e-10, 10000, absorption[j], rates, 1);
  }
}
model { for (j in 1:J) target += normal_lpdf(levels[j, :, 2] | 0.3, 0.5); }
generated quantities {
  real random_level = normal_rng(ode_rk45(doses, [1, 0]', 0, {1.0, 3.0}, absorption[1], rates, 2)[2, 2], 0.01);
}
