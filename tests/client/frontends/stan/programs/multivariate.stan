data { int N; int K; matrix[N, K] X; }
transformed data {
  array[N] row_vector[K] rows_of_X;
  for (n in 1:N) rows_of_X[n] = X[n];
}
parameters { vector[K] mu; cov_matrix[K] S, W; corr_matrix[K] R; real<lower=0> nu; }
transformed parameters {
  matrix[K, K] L = cholesky_decompose(S);
  matrix[K, K] M = cholesky_decompose(W);
  array[13] real densities = {
    multi_normal_lpdf(rows_of_X | mu', S), multi_normal_cholesky_lpdf(mu | X[1]', L), multi_normal_prec_lpdf(rows_of_X | mu', S),
    multi_student_t_lpdf(rows_of_X | nu, mu', S), multi_student_t_cholesky_lpdf(X[2]' | nu, mu, L),
    lkj_corr_lpdf(R | nu), lkj_corr_cholesky_lpdf(cholesky_decompose(R) | nu), wishart_lpdf(W | nu + 2, S),
    inv_wishart_lpdf(W | nu + 3, S), wishart_cholesky_lpdf(M | nu + 2, L), inv_wishart_cholesky_lpdf(M | nu + 2, L),
    multi_gp_lpdf(X[1:3] | S, exp(mu)), multi_gp_cholesky_lpdf(X[1:3] | L, exp(mu))
  };
}
model {
  target += sum(densities);
  for (n in 1:N) target += multi_normal_lpdf(X[n]' | mu * X[n, 1], S) + multi_normal_lpdf(X[n]' | mu, S + n * W);
}
