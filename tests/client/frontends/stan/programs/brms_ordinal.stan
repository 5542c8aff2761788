functions {
  real cumulative_logit_lpmf(int y, real mu, real disc, vector thres) {
    int nthres = num_elements(thres);
    if (y == 1) return log_inv_logit(disc * (thres[1] - mu));
    else if (y == nthres + 1) return log1m_inv_logit(disc * (thres[nthres] - mu));
    else return log_inv_logit_diff(disc * (thres[y] - mu), disc * (thres[y - 1] - mu));
  }
  real stopping_lpmf(int y, real mu, vector thres) {
    int nthres = num_elements(thres);
    vector[nthres + 1] p;
    vector[nthres] q;
    int k = 1;
    while (k <= min(y, nthres)) {
      q[k] = log1m_inv_logit(thres[k] - mu);
      p[k] = log1m_exp(q[k]);
      for (kk in 1:(k - 1)) p[k] = p[k] + q[kk];
      k += 1;
    }
    if (y == nthres + 1) p[nthres + 1] = sum(q);
    return p[y];
  }
  real monotonic(vector scale, int i) {
    if (i == 0) return 0;
    else return rows(scale) * sum(scale[1:i]);
  }
}
data { int N; array[N] int y_cat; array[N] int g; }
parameters { ordered[3] Intercept; real bsp; simplex[3] simo; real<lower=0> disc; }
model {
  vector[N] mu = rep_vector(0.0, N);
  for (n in 1:N) mu[n] += bsp * monotonic(simo, g[n] - 1);
  for (n in 1:N) target += cumulative_logit_lpmf(y_cat[n] | mu[n], disc, Intercept) + stopping_lpmf(y_cat[n] | mu[n], Intercept);
  target += dirichlet_lpdf(simo | [1, 2, 1]');
}
