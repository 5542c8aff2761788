parameters { vector[2] u; }
transformed parameters {
  simplex[3] p = append_row(inv_logit(u) / 2, 1 - sum(inv_logit(u)) / 2);
  cov_matrix[2] S = [[2, tanh(u[1])], [tanh(u[1]), 1]];
  real<lower=-0.1, upper=9> cut = u[2];
}
model { target += log(p[3]) + log_determinant(S) + cut; }
