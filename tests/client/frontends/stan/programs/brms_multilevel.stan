functions {
  matrix scale_effects(matrix z, vector SD, matrix L) { return transpose(diag_pre_multiply(SD, L) * z); }
}
data { int<lower=1> N; vector[N] y; int<lower=1> K; matrix[N, K] X; int<lower=1> J; array[N] int<lower=1> g; vector[N] x; int prior_only; }
transformed data {
  matrix[N, K - 1] Xc;
  vector[K - 1] means_X;
  for (i in 2:K) {
    means_X[i - 1] = mean(X[, i]);
    Xc[, i - 1] = X[, i] - means_X[i - 1];
  }
}
parameters { vector[K - 1] b; real Intercept; real<lower=0> sigma; vector<lower=0>[2] sd_1; matrix[2, J] z_1; cholesky_factor_corr[2] L_1; }
transformed parameters {
  matrix[J, 2] r_1 = scale_effects(z_1, sd_1, L_1);
  vector[J] r_1_1 = r_1[, 1];
  vector[J] r_1_2 = r_1[, 2];
  real lprior = 0;
  lprior += student_t_lpdf(Intercept | 3, 0.2, 2.5);
  lprior += student_t_lpdf(sigma | 3, 0, 2.5) - 1 * student_t_lccdf(0 | 3, 0, 2.5);
  lprior += student_t_lpdf(sd_1 | 3, 0, 2.5) - 2 * student_t_lccdf(0 | 3, 0, 2.5);
  lprior += lkj_corr_cholesky_lpdf(L_1 | 1);
}
model {
  if (!prior_only) {
    vector[N] mu = rep_vector(0.0, N);
    mu += Intercept;
    for (n in 1:N) mu[n] += r_1_1[g[n]] + r_1_2[g[n]] * x[n];
    target += normal_id_glm_lpdf(y | Xc, mu, b, sigma);
  }
  target += lprior;
  target += std_normal_lpdf(to_vector(z_1));
}
generated quantities {
  real b_Intercept = Intercept - dot_product(means_X, b);
  corr_matrix[2] Cor_1 = multiply_lower_tri_self_transpose(L_1);
  vector<lower=-1, upper=1>[1] cor_1;
  for (k in 1:2) for (j in 1:(k - 1)) cor_1[choose(k - 1, 2) + j] = Cor_1[j, k];
}
