data { int T; vector[T] series; }
parameters { matrix[2, 2] A; vector<lower=0>[2] noise; real<lower=0> error; }
model {
  vector[2] state = [0, 0]';
  matrix[2, 2] P = identity_matrix(2);
  row_vector[2] H = [1, 0.5];
  for (t in 1:T) {
    state = A * state;
    P = quad_form(P, A') + diag_matrix(noise);
    if (series[t] < 1) {
      real F = H * P * H' + error;
      vector[2] gain = P * H' / F;
      target += normal_lpdf(series[t] | H * state, sqrt(F));
      state += gain * (series[t] - H * state);
      P -= gain * H * P;
    }
  }
}
