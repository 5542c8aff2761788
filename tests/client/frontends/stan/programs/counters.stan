data { int N; int J; vector[N] x; array[N] int y_bin; }
parameters { vector[sum(y_bin)] missing; vector[6] below; }
transformed parameters {
  vector[N] filled;
  matrix[4, 4] L = identity_matrix(4);
  {
    int used = 0;
    int k = 1;
    for (n in 1:N) {
      if (y_bin[n]) {
        used += 1;
        filled[n] = missing[used];
      } else {
        filled[n] = x[n];
      }
    }
    for (j in 1:4) for (i in j + 1:4) {
      L[i, j] = below[k];
      k = k + 1;
    }
  }
}
model { target += -dot_self(filled - x) + sum(L * L' * x[1:4]); }
