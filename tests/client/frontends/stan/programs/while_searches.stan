// Counters that go up or down, and that stop early at a condition on parameters.
functions {
  real interpolated(real t, vector knots, vector heights) {
    int i = 1;
    while (i < rows(knots) - 1 && knots[i + 1] < t) i += 1;
    return heights[i] + (heights[i + 1] - heights[i]) * (t - knots[i]) / (knots[i + 1] - knots[i]);
  }
}
data {
  int N;
  vector[N] x;
  array[N] int y_count;
}
parameters {
  real a;
  vector[6] v;
}
transformed parameters {
  vector[N] cycled;
  {
    int n = N;
    int phase = 1;
    while (n > 0) {
      phase = phase % 5 + 1;
      cycled[n] = v[phase] * x[n];
      n -= 1;
    }
  }
}
model {
  target += dot_self(cycled);
  for (n in 1:N) {
    int last = 6;
    int count = 0;
    int left = y_count[n];
    real mass = 0;
    target += interpolated(2 * a * x[n], linspaced_vector(6, -2, 2), v);
    while (last > 1 && v[last] < a * x[n]) last -= 1;
    while (5 >= count && mass < a + x[n]) {
      count += 1;
      mass += square(sum(v[1:count]));
    }
    while (0 < left) {
      target += a * left;
      left = left - 1;
      target += left * v[left + 1];
    }
    target += v[last] * last + mass + a * (count + left);
  }
}
