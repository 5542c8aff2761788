data { int N; vector[N] x; array[N] int y_count; }
parameters { vector[3] v; matrix[3, 3] A; }
transformed parameters {
  matrix[3, 3] B = add(A, diag_matrix(rep_vector(3, 3)));
  vector[3] combined = subtract(multiply(A, v), elt_multiply(v, plus(v))) + elt_divide(minus(v), exp(v)) + divide(v, 4)
    + mdivide_left(B, v) + mdivide_right(v', B)';
  array[12] real truths = {
    logical_lt(v[1], v[2]), logical_lte(1, 1), logical_gt(v[1], 0), logical_gte(2, 3), logical_eq(2, 2.0), logical_neq(v[1], v[1]),
    logical_and(2, 0), logical_or(0, -3), logical_negation(0), modulus(-7, 3), divide(-7, 2), 7 % -3
  };
  vector[6] shifted = append_row(v, 2 * v);
  matrix[3, 3] swapped = A;
  shifted[2:6] = shifted[1:5];
  shifted[{1, 3, 1}] = shifted[{6, 5, 4}];
  shifted[4:] .*= shifted[:3];
  swapped[{3, 1}, 2:] = swapped[{1, 2}, {1, 1}]';
  swapped *= swapped';
}
model { target += combined' * v + to_vector(truths)' * x[1:12] + shifted' * x[1:6] + sum(swapped .* A); }
