data {
  int<lower=0> N;
  int<lower=1> J;
  array[N] int<lower=1, upper=J> county;
  vector[N] ground;
  vector[N] y;
}
parameters {
  real mu;
  real<lower=0> spread;
  vector[J] offsets;
  real beta;
  real<lower=0> sigma;
}
model {
  vector[J] levels = mu + spread * offsets;
  mu ~ normal(0, 10);
  spread ~ normal(0, 1);
  offsets ~ std_normal();
  beta ~ normal(0, 10);
  sigma ~ normal(0, 1);
  for (n in 1:N) {
    y[n] ~ normal(levels[county[n]] + beta * ground[n], sigma);
  }
}
