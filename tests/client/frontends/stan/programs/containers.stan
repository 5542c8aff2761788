data { int N; vector[N] x; array[N] int y_count; }
transformed data {
  vector[5] made = linspaced_vector(5, -1, 3) + one_hot_vector(5, 2) + ones_vector(5) + uniform_simplex(5);
  array[12] int spaced = append_array(linspaced_int_array(5, 2, 11), linspaced_int_array(7, 1, 3));
  real summary = quantile(x, 0.3) + sum(quantile(x, {0.0, 0.9, 1.0})) + rank(x, 4) + max(y_count) + prod(spaced[1:3]);
}
parameters { vector[5] v; matrix[2, 3] A; array[2, 2] real a; }
transformed parameters {
  array[15] real reduced = {
    sum(A), prod(v), min(A), max(v), mean(A), variance(v), sd(a[1]), log_sum_exp(A), norm1(v), norm2(v),
    distance(v, made), squared_distance(v, made), dims(a)[2] + size(A) + num_elements(a) + size(a), rows(v') + cols(v'), summary
  };
  vector[5] mixed = cumulative_sum(v) + softmax(v) + log_softmax(v) + reverse(v) + sort_asc(v) .* made - sort_desc(v);
  matrix[2, 3] repeated = rep_matrix(v[1:2], 3) + rep_matrix(A[2], 2) + to_matrix(rep_array(v[3], 2, 3));
  array[4, 2] real joined = append_array(reverse(a), exp(a));
}
model { target += sum(reduced) + mixed' * made + sum(repeated .* A) + joined[1, 2] * joined[4, 1] + to_vector(spaced)[6:10]' * v; }
