data { int N; int J; array[J] int sizes; vector[N] y; vector[N] x; }
parameters { real<lower=0> rho; real mu; }
model {
  int position = 0;
  for (j in 1:J) {
    int n = sizes[j];
    if (n) {
      matrix[n, n] S = add_diag(gp_exp_quad_cov(to_array_1d(x[position + 1:position + n]), 1, rho), 0.3);
      target += multi_normal_lpdf(y[position + 1:position + n] | rep_vector(mu, n), S);
    }
    position += n;
  }
}
