data { int N; int K; matrix[N, K] X; vector[N] x; array[N] int y_count; }
transformed data {
  matrix[4, 3] tall = X[1:4];
  vector[N] untied = x + linspaced_vector(N, 0, 0.001);
  tuple(matrix[4, 4], matrix[4, 3]) whole = qr(tall);
  tuple(matrix[4, 3], vector[3], matrix[3, 3]) parts = svd(tall);
  tuple(vector[3], array[3] int, array[3] int) sparse = csr_extract([[0, 2.5, 0], [1, 0, -3]]);
}
parameters { vector[3] v; matrix[4, 3] A; }
transformed parameters {
  row_vector[4] rows_made = rep_row_vector(v[1], 4) + zeros_row_vector(4) + ones_row_vector(4) + one_hot_row_vector(4, 3)
    + linspaced_row_vector(4, -1, 2);
  vector[4] arrays_made = zeros_vector(4) + to_vector(zeros_array(4)) + to_vector(ones_array(4))
    + 2 * to_vector(one_hot_array(4, 2)) + to_vector(linspaced_array(4, 0.5, 2)) + to_vector(zeros_int_array(4))
    + to_vector(ones_int_array(4)) + 3 * to_vector(one_hot_int_array(4, 4));
  vector[N] order = to_vector(sort_indices_asc(untied));
  matrix[4, 3] factors = whole.2 + qr_R(tall) + whole.1[:, 1:3] + 2 * qr_Q(tall)[:, 1:3] + qr_thin(A).1 * qr_thin(A).2';
  matrix[4, 3] rebuilt = diag_post_multiply(parts.1, parts.2) * parts.3' + square(svd_U(tall));
  vector[3] entries = sparse.1 + to_vector(sparse.2) .* to_vector(sparse.3) + eigendecompose_sym(crossprod(A)).2;
  matrix[3, 2] moved = matrix_exp_multiply(A[1:3], A[2:4, 1:2]);
  real odd = std_normal_qf(inv_logit(v[2])) + lambert_wm1(-0.2) + 1e15 * machine_precision();
}
model { target += rows_made * arrays_made + sum(factors .* rebuilt) + entries' * v + sum(moved) + odd; }
