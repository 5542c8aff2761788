functions {
  vector shrunk(vector v, real by) { return v / (1 + by * rows(v)); }
}
data { int N; int J; int K; array[J] int sizes; vector[N] y; matrix[N, K] X; array[N] int g; }
parameters { vector[J] mu; vector[K] beta; real<lower=0> sigma; }
transformed parameters {
  vector[N] fitted;
  {
    int start = 1;
    for (j in 1:J) {
      int end = start + sizes[j] - 1;
      fitted[start:end] = rep_vector(mu[j], sizes[j]) + X[start:end] * beta;
      start = end + 1;
    }
  }
}
model {
  int position = 1;
  for (j in 1:J) {
    vector[sizes[j]] own = segment(y, position, sizes[j]);
    target += normal_lpdf(own | mu[j] + shrunk(segment(fitted, position, sizes[j]), sigma), sigma);
    if (sizes[j] > 0) target += log_sum_exp(own * mu[j]) + mean(mu[segment(g, position, sizes[j])]);
    position += sizes[j];
  }
}
