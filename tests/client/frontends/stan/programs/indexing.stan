data { int N; int K; matrix[N, K] X; array[N] int g; }
parameters { matrix[4, 3] A; array[2, 3] vector[2] v; array[2] matrix[2, 3] m; row_vector[5] r; }
transformed parameters {
  matrix[3, 2] B = A[{4, 1, 1}, 2:];
  array[3] real c = v[2, :, 1];
  array[2] row_vector[2] d = m[:, 2, :2];
  array[2] vector[2] e = m[{2, 1}, :, 3];
  matrix[2, 2] f = A[2:4][{3, 1}, {2, 3}];
  row_vector[5] shifted = r;
  matrix[4, 3] C = A;
  vector[4] repeated = rep_vector(0, 4);
  shifted[2:5] = shifted[1:4];
  C[{1, 3}, 2:3] = f;
  C[:, 1] = C[{4, 3, 2, 1}, 3];
  C[4] *= 2;
  C[2][3] -= r[1];
  repeated[{1, 2, 2, 4}] = A[:, 2];
}
model {
  target += sum(B[1]) + c[3] * d[2][1] + e[1, 2] + sum(A[g] .* X) + sum(r[4:3]) + shifted * r';
  target += sum(C .* A) + repeated[2] + sum(block(A, 2, 2, 3, 2) * v[1, 2]) + sum(sub_row(A, 3, 2, 2));
  target += sum(sub_col(A, 2, 3, 2) .* tail(r, 2)') + head(r, 3) * row(A, 2)' + segment(r, 2, 4) * col(A, 1);
}
