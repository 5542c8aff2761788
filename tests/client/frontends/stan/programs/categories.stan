data { int N; vector[N] x; array[N] int y_cat; array[N] int y_count; }
parameters { simplex[4] theta; vector[4] v; ordered[3] cuts; real b; array[2] simplex[4] shares; }
transformed parameters {
  array[N] vector[3] own_cuts;
  for (n in 1:N) own_cuts[n] = cuts * (1 + 0.01 * n);
  array[10] real masses = {
    categorical_lpmf(y_cat | theta), categorical_logit_lpmf(y_cat | v), ordered_logistic_lpmf(y_cat | b * x, cuts),
    ordered_probit_lpmf(y_cat | b * x, cuts), ordered_logistic_lpmf(y_cat | b * x, own_cuts),
    multinomial_lpmf(y_count[1:4] | theta), multinomial_logit_lpmf(y_count[5:8] | v),
    dirichlet_multinomial_lpmf(y_count[1:4] | exp(v)), dirichlet_lpdf(shares | exp(v)), dirichlet_lpdf(theta | 3 * shares[1])
  };
}
model {
  target += sum(masses) + log_mix(theta, v) + log_mix(theta[1], b, v[2]);
  for (n in 1:N) target += categorical_logit_lpmf(y_cat[n] | v * x[n]) + ordered_logistic_lpmf(y_cat[n] | b * x[n], cuts);
}
