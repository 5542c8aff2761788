// Bounds that depend on parameters and may be infinite, and one that only a NaN breaks.
transformed data {
  vector[3] floors = [-1, negative_infinity(), 0.5]';
  vector[3] ceilings = [positive_infinity(), 2, 3]';
}
parameters {
  real a;
  real<lower=0> scale;
  real<lower=(a > 0 ? 0 : negative_infinity())> sometimes_positive;
  real<lower=0, upper=(a > 0 ? a : positive_infinity())> sometimes_capped;
  vector<lower=(floors - a), upper=(ceilings - a)>[3] z;
}
transformed parameters {
  real<lower=0> reported = sqrt(a + 0.5);
}
model {
  target += scale * (sometimes_positive + sometimes_capped) - dot_self(z);
}
