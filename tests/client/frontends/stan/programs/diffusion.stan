data { int N; vector[N] y_pos; vector[N] x; }
parameters { real<lower=0> boundary; real<lower=0, upper=0.2> delay; real<lower=0, upper=1> bias; real drift; }
model {
  target += wiener_lpdf(y_pos | 2 * boundary, delay, bias, drift * x);
  target += 0.1 * target() * drift;
}
