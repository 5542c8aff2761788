parameters { vector[3] mu; cov_matrix[3] S; }
model { target += std_normal_lpdf(mu) + wishart_lpdf(S | 4, identity_matrix(3)); }
generated quantities {
  array[5] vector[3] random_vectors = {
    multi_normal_rng(mu, S), multi_normal_cholesky_rng(mu, cholesky_decompose(S)),
    multi_student_t_rng(3, mu, S), dirichlet_rng(exp(3 * mu)), multi_normal_rng({mu, -mu}, S)[2]
  };
  array[6] matrix[3, 3] random_matrices = {
    wishart_rng(4, S), inv_wishart_rng(6, S), wishart_cholesky_rng(4, cholesky_decompose(S)),
    inv_wishart_cholesky_rng(6, cholesky_decompose(S)), lkj_corr_rng(3, 2), lkj_corr_cholesky_rng(3, 0.7)
  };
  array[4] int random_categories = {
    categorical_rng(softmax(2 * mu)), categorical_logit_rng(3 * mu), ordered_logistic_rng(mu[1], [-1, 0, 2]'),
    ordered_probit_rng(mu[1], [-1, 0, 2]')
  };
  array[3, 3] int random_counts = {
    multinomial_rng(softmax(mu), 20), multinomial_logit_rng(2 * mu, 20), dirichlet_multinomial_rng(exp(mu), 20)
  };
}
