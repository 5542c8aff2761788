data { int N; int K; matrix[N, K] X; }
parameters { matrix[2, 3] A; array[2, 3] real a; vector[6] v; }
transformed parameters {
  vector[6] by_columns = to_vector(A);
  row_vector[6] as_row = to_row_vector(A);
  array[6] real by_rows = to_array_1d(a);
  array[6] real of_matrix = to_array_1d(A);
  matrix[3, 2] B = to_matrix(v, 3, 2);
  matrix[3, 2] C = to_matrix(to_array_1d(a), 3, 2, 0);
  matrix[3, 2] D = to_matrix(A, 3, 2);
  matrix[2, 3] E = to_matrix(a) + [[1, 2, 3], [v[1], 5, 6]];
  matrix[4, 4] F = append_row(append_col(append_col(B, C[:, 1]), D[:, 2]), append_col(1, v[1:3]'));
  real weighted = 0;
  {
    real weight = 1;
    for (element in A) {
      weighted += weight * element;
      weight *= 2;
    }
  }
}
model {
  target += (by_columns + as_row' .^ 2 + to_vector(by_rows) .* to_vector(of_matrix))' * to_vector(X)[1:6];
  target += trace(E * B) + sum(F * F') + weighted;
}
