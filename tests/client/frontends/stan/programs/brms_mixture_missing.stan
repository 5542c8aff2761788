data { int N; vector[N] y; vector[N] x; }
transformed data { array[3] int Jmi = {2, 9, 17}; }
parameters { ordered[2] Intercept; simplex[2] theta; vector<lower=0>[2] sigma; vector[3] Ymi; real b; }
model {
  vector[N] Yl = x;
  Yl[Jmi] = Ymi;
  for (n in 1:N) {
    array[2] real ps;
    ps[1] = log(theta[1]) + normal_lpdf(y[n] | Intercept[1] + b * Yl[n], sigma[1]);
    ps[2] = log(theta[2]) + student_t_lpdf(y[n] | 4, Intercept[2], sigma[2]);
    target += log_sum_exp(ps);
  }
  target += normal_lpdf(Yl | 0, 1);
}
