functions {
  vector horseshoe_scales(vector lambda, real tau, real c2) {
    vector[rows(lambda)] lambda2 = square(lambda);
    return sqrt(c2 * lambda2 ./ (c2 + tau ^ 2 * lambda2)) * tau;
  }
}
data { int N; int K; int J; matrix[N, K] X; array[N] int y_count; array[N] int g; }
transformed data {
  array[4] int edges1 = {1, 1, 2, 3};
  array[4] int edges2 = {2, 3, 4, 4};
}
parameters { vector[K] zb; real<lower=0> global; real<lower=0> slab; vector<lower=0>[K] local; vector[J] zcar; real<lower=0> sdcar; }
transformed parameters { vector[K] b = zb .* horseshoe_scales(local, global, 4 * slab); }
model {
  y_count ~ poisson_log_glm(X, (zcar * sdcar)[g], b);
  zb ~ std_normal();
  local ~ student_t(1, 0, 1);
  slab ~ inv_gamma(2, 2);
  target += -0.5 * dot_self(zcar[edges1] - zcar[edges2]);
  sum(zcar) ~ normal(0, 0.1 * J);
}
