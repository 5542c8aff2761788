data { int N; int K; matrix[N, K] X; }
transformed data {
  matrix[N, K] Q = qr_thin_Q(X);
  matrix[K, K] R = qr_thin_R(X);
  matrix[K, K] rebuilt = diag_post_multiply(svd_V(X), singular_values(X)) * svd_V(X)';
}
parameters { matrix[4, 3] B; }
transformed parameters {
  matrix[4, 3] A = B + X[1:4];
  vector[3] values = eigenvalues_sym(crossprod(A));
  matrix[3, 3] root = tcrossprod(diag_post_multiply(eigenvectors_sym(crossprod(A)), values .^ 0.25));
  matrix[3, 3] flow = matrix_exp(B[1:3]) + scale_matrix_exp_multiply(0.3, B[2:4], R);
}
model { target += sum((root + flow + qr_thin_R(A)) .* rebuilt) / 10 + sum(qr_thin_Q(A) .* Q[1:4]) + singular_values(A)' * values; }
