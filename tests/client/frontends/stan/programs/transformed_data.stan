data { int N; int J; vector[N] x; array[N] int g; array[N] int y_bin; }
transformed data {
  array[J] int counts = rep_array(0, J);
  int ones = 0;
  array[sum(y_bin)] int places;
  vector[N] smooth;
  vector[J] peak = rep_vector(negative_infinity(), J);
  int steps = 0, value = 27;
  for (n in 1:N) {
    counts[g[n]] += 1;
    if (y_bin[n] == 0) continue;
    ones += 1;
    places[ones] = n;
  }
  for (n in 1:N) {
    smooth[n] = n == 1 ? x[1] : 0.7 * smooth[n - 1] + 0.3 * x[n];
    if (x[n] > peak[g[n]]) peak[g[n]] = x[n];
  }
  while (1) {
    if (value == 1) break;
    value = value % 2 ? 3 * value + 1 : value %/% 2;
    steps += 1;
  }
}
parameters { vector[J] a; real b; }
model { target += to_vector(counts)' * a + b * sum(smooth[places]) + peak' * square(a) + steps * b; }
