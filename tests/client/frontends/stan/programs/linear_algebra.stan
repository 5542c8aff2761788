data { int N; int K; matrix[N, K] X; }
transformed data {
  matrix[3, 3] sparse = [[0, 2, 0], [0, 0, 0], [1, 0, -3]];
  array[3] int columns = csr_extract_v(sparse);
  array[4] int starts = csr_extract_u(sparse);
  vector[3] entries = csr_extract_w(sparse);
}
parameters { matrix[3, 3] B; vector[3] v; matrix[3, 2] C; }
transformed parameters {
  matrix[3, 3] A = B + 2 * identity_matrix(3);
  matrix[3, 3] S = add_diag(crossprod(A), 0.1 * exp(v));
  array[13] matrix[3, 3] squares = {
    inverse(A), inverse_spd(S), B / A, A \ B, mdivide_left_spd(S, B), mdivide_right_spd(B, S), mdivide_left_tri_low(A, B),
    mdivide_right_tri_low(B, A), chol2inv(cholesky_decompose(S)), matrix_power(B, 3) + tcrossprod(C),
    quad_form_diag(A, v) + diag_pre_multiply(v, B) + diag_post_multiply(B, v), symmetrize_from_lower_tri(B),
    multiply_lower_tri_self_transpose(A) + v * v' + csr_to_dense_matrix(3, 3, v, columns, starts)
  };
  vector[3] w = rows_dot_product(A, B) + columns_dot_product(A, B)' + rows_dot_self(C) + columns_dot_self(B)' + diagonal(A)
                + (v' / A)' + csr_matrix_times_vector(3, 3, entries, columns, starts, v);
}
model {
  for (k in 1:13) target += sum(squares[k] .* X[k:k + 2]);
  target += w' * v + determinant(A) + log_determinant(A) + log_determinant_spd(S) + quad_form(A, v) + sum(quad_form_sym(S, C));
  target += trace_dot(A, B) + sum(2 / (3 + v)) + trace_quad_form(A, C) + trace_gen_quad_form(B[1:2, 1:2], A, C) + sum(generalized_inverse(C + X[1:3, 1:2]));
}
