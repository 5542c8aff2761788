parameters {
  ordered[3] a;
  positive_ordered[2] b;
  simplex[4] c;
  array[2] simplex[3] d;
  unit_vector[3] e;
  sum_to_zero_vector[4] f;
  simplex[1] one;
  array[2] ordered[2] h;
}
model { target += a' * d[1] + b' * h[2] + c' * f + e' * d[2] * one[1] + h[1, 2]; }
