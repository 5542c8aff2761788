data { int K; }
transformed data {
  vector[3] low = [0, negative_infinity(), -2]';
  vector[3] high = [positive_infinity(), 1, 2]';
}
parameters {
  real<lower=1> a;
  real<upper=-a> b;
  real<lower=b, upper=a ^ 2> c;
  vector<lower=low, upper=high>[3] d;
  real<offset=c, multiplier=a> e;
  array[2] vector<multiplier={abs(d) + 1, exp(d)}>[3] f;
  matrix<upper=3, lower=-1>[2, K] m;
  row_vector<offset=3>[2] r;
  vector[0] nothing;
  real<lower=(K > 5 ? 0 : negative_infinity())> free;
}
model { target += a * b + c + d' * f[2] + e + sum(f[1]) + r * m * d + sum(nothing) + free; }
