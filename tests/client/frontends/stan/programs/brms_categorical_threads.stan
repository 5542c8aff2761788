functions {
  array[] int sequence(int start, int end) {
    array[end - start + 1] int seq;
    for (n in 1:num_elements(seq)) seq[n] = n + start - 1;
    return seq;
  }
  real partial_lpmf(array[] int seq, int start, int end, data array[] int Y, data matrix X, matrix b) {
    real ptarget = 0;
    int N = end - start + 1;
    matrix[N, 3] eta = X[start:end] * b;
    array[N] vector[4] mu;
    for (n in 1:N) mu[n] = transpose([0, eta[n, 1], eta[n, 2], eta[n, 3]]);
    for (n in 1:N) {
      int nn = n + start - 1;
      ptarget += categorical_logit_lpmf(Y[nn] | mu[n]);
    }
    return ptarget;
  }
}
data { int N; int K; matrix[N, K] X; array[N] int y_cat; }
transformed data { array[N] int seq = sequence(1, N); }
parameters { matrix[K, 3] b; }
model { target += reduce_sum(partial_lpmf, seq, 6, y_cat, X, b); }
