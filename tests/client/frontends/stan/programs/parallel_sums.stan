functions {
  real part_lpmf(array[] int y, int start, int end, vector x, vector b) {
    return poisson_log_lupmf(y | b[1] + b[2] * x[start:end]);
  }
  vector shard(vector common, vector own, data array[] real x, data array[] int counts) {
    return [normal_lpdf(x[1:counts[1]] | own[1], exp(common[1])), common[2] * own[1]]';
  }
}
data { int N; int J; vector[N] x; array[N] int y_count; }
transformed data {
  array[J, 6] real pieces = to_array_2d(to_matrix(x, J, 6));
  array[J, 1] int counts = {{6}, {3}, {5}, {3}};
}
parameters { vector[2] b; array[J] vector[1] own; }
model {
  target += reduce_sum(part_lupmf, y_count, 1, x, b);
  target += map_rect(shard, b, own, pieces, counts)' * x[1:2 * J];
}
