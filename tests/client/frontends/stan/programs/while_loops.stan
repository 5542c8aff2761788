data { int N; int J; vector[N] x; vector[N] y; array[J] int sizes; }
parameters { real a; real<lower=0> b; vector[J] mu; }
transformed parameters {
  real level = a;
  real passed = 0;
  {
    int n = 1;
    while (n <= N) {
      level = 0.5 * level + x[n] * b;
      n += 1;
      passed += n * level;
    }
    n = 3;
    while (passed < 40 * a && n < N) {
      passed += b * square(y[n]);
      n += 1;
    }
    passed += n;
  }
}
model {
  int start = 1;
  for (j in 1:J) {
    target += dot_product(reverse(segment(y, start, sizes[j])), segment(x, start, sizes[j])) * mu[j];
    start += sizes[j];
  }
  target += sin(level) + passed / 100 + fmin(a, not_a_number());
}
