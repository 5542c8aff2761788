data { int N; int K; matrix[N, K] X; }
parameters {
  cholesky_factor_corr[4] a;
  corr_matrix[4] b;
  array[2] cov_matrix[3] c;
  cholesky_factor_cov[4, 3] d;
  cholesky_factor_cov[2] e;
  row_stochastic_matrix[3, 4] f;
  column_stochastic_matrix[4, 3] h;
  sum_to_zero_matrix[4, 3] z;
}
model { target += sum((a * b * d * c[1] + f' * c[2] + h + z) .* X[1:4]) + e[2, 1] * e[2, 2]; }
