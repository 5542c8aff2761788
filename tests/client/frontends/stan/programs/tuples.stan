functions {
  tuple(real, vector) centred(vector x) { return (mean(x), x - mean(x)); }
  real spread(tuple(real, vector) parts) { return parts.1 * dot_self(parts.2); }
}
data { int N; vector[N] x; tuple(int, vector[2]) pair; }
parameters { tuple(real<lower=0>, simplex[3]) p; vector[3] v; }
transformed parameters {
  real centre;
  vector[3] rest;
  (centre, rest) = centred(v .* p.2);
}
model {
  tuple(real, tuple(int, vector[2])) nested = (p.1, pair);
  nested.2.2[1] = v[1];
  target += spread(centred(v)) * nested.1 + centre + rest[nested.2.1] + prod(nested.2.2);
}
