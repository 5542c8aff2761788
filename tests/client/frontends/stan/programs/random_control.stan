functions {
  real positive_normal_rng(real mu) {
    real draw = normal_rng(mu, 1);
    while (draw < 0) draw = normal_rng(mu, 1);
    return draw;
  }
  int arrivals_rng(real rate) {
    real clock = 0;
    for (count in 0:1000) {
      clock += exponential_rng(rate);
      if (clock > 3) return count;
    }
    return -1;
  }
}
parameters { real mu; real<lower=0> rate; }
model { target += std_normal_lpdf(mu) + exponential_lpdf(rate | 1); }
generated quantities {
  real doubled = 2 * mu;
  real random_positive = positive_normal_rng(doubled);
  int random_arrivals = arrivals_rng(rate);
  real random_claims;
  vector[4] random_path;
  {
    int count = poisson_rng(2 * rate);
    vector[count] claims = to_vector(gamma_rng(rep_vector(2, count), 1));
    random_claims = sum(cumulative_sum(claims));
  }
  random_path[1] = mu;
  for (t in 2:4) random_path[t] = bernoulli_rng(0.7) ? normal_rng(random_path[t - 1], 1) : 0;
}
