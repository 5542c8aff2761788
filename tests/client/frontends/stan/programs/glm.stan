data { int N; int K; matrix[N, K] X; vector[N] x; vector[N] y; array[N] int y_bin, y_count, y_cat, trials; }
parameters { real a; vector[K] b; real<lower=0> s; matrix[K, 4] B; vector[4] A; ordered[3] cuts; }
model {
  target += normal_id_glm_lpdf(y | X, a, b, s) + normal_id_glm_lpdf(y | X[1], a * x, b, s * exp(x));
  target += bernoulli_logit_glm_lpmf(y_bin | X, a * x, b) + poisson_log_glm_lpmf(y_count | X, a, b);
  target += binomial_logit_glm_lpmf(y_count | trials, X, a, b) + bernoulli_logit_glm_lpmf(1 | X, a, b);
  target += neg_binomial_2_log_glm_lpmf(y_count | X, a, b, s);
  target += categorical_logit_glm_lpmf(y_cat | X, A, B) + ordered_logistic_glm_lpmf(y_cat | X, b, cuts);
}
