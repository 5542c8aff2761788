data { int T; vector[T] series; }
parameters { array[3] simplex[3] moves; ordered[3] mu; simplex[3] first; }
transformed parameters {
  matrix[3, 3] Gamma;
  matrix[3, T] log_omega;
  for (k in 1:3) {
    Gamma[k] = moves[k]';
    for (t in 1:T) log_omega[k, t] = normal_lpdf(series[t] | mu[k], 0.8);
  }
}
model {
  vector[3] forward = log(first) + log_omega[:, 1];
  for (t in 2:T) {
    vector[3] before = forward;
    for (k in 1:3) forward[k] = log_sum_exp(before + log(Gamma[:, k])) + log_omega[k, t];
  }
  target += log_sum_exp(forward) + 0.5 * hmm_marginal(log_omega, Gamma, first);
}
generated quantities {
  matrix[3, T] smoothed = hmm_hidden_state_prob(log_omega, Gamma, first);
  array[5] int random_states = hmm_latent_rng(log_omega, Gamma, first)[3:7];
  array[T] int best;
  {
    array[T, 3] int came_from;
    vector[3] score = log(first) + log_omega[:, 1];
    for (t in 2:T) {
      vector[3] before = score;
      for (k in 1:3) {
        /* Stan 2.39 sorts an expression wrongly, so this is a variable. */
        vector[3] ways = before + log(Gamma[:, k]);
        came_from[t, k] = sort_indices_desc(ways)[1];
        score[k] = before[came_from[t, k]] + log(Gamma[came_from[t, k], k]) + log_omega[k, t];
      }
    }
    best[T] = sort_indices_desc(score)[1];
    for (back in 1:T - 1) best[T - back] = came_from[T - back + 1, best[T - back + 1]];
  }
}
