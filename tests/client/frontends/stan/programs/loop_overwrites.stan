data { int N; vector[N] x; }
parameters { vector[N] p; }
transformed parameters {
  vector[N] ahead = p;
  vector[N] behind = p;
  vector[N] swapped = p;
  vector[4] last = rep_vector(0, 4);
  for (n in 1:N - 1) ahead[n] = ahead[n + 1] * 2;
  for (n in 2:N) behind[n] = behind[n - 1] * 0.5 + behind[n];
  for (n in 1:N) {
    real held = swapped[n];
    swapped[n] = swapped[N + 1 - n] + 0.1 * n;
    swapped[N + 1 - n] = held;
    last[n % 4 + 1] = p[n];
  }
}
model { target += (ahead + square(behind) + swapped)' * x + prod(last); }
