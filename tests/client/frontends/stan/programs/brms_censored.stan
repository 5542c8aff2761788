data { int N; vector[N] y_pos; vector[N] x; array[N] int<lower=-1, upper=2> censored; }
transformed data {
  int Nevent = 0;
  int Nright = 0;
  array[N] int Jevent;
  array[N] int Jright;
  for (n in 1:N) {
    if (censored[n] == 0) {
      Nevent += 1;
      Jevent[Nevent] = n;
    } else if (censored[n] == 1) {
      Nright += 1;
      Jright[Nright] = n;
    }
  }
}
parameters { real Intercept; real b; real<lower=0> shape; }
model {
  vector[N] mu = exp(Intercept + b * x) / tgamma(1 + 1 / shape);
  target += weibull_lpdf(y_pos[Jevent[1:Nevent]] | shape, mu[Jevent[1:Nevent]]);
  target += weibull_lccdf(y_pos[Jright[1:Nright]] | shape, mu[Jright[1:Nright]]);
  for (n in 1:N) {
    if (censored[n] == -1) target += weibull_lcdf(y_pos[n] | shape, mu[n]);
    else if (censored[n] == 2) target += log_diff_exp(weibull_lcdf(y_pos[n] + 1 | shape, mu[n]), weibull_lcdf(y_pos[n] | shape, mu[n]));
  }
}
