data { int N; int K; vector[N] x; }
parameters { vector[4] p; }
transformed parameters {
  array[22] real r = {
    -p[1] ^ 2, 2 ^ -p[2] * 3, exp(p[1]) ^ 2 ^ 0.5, p[1] - p[2] - p[3], p[1] / 2 / (3 + p[2]),
    N / 5 * p[1], -N / 5, N % -5, -N % 5, N * 7 %/% K, 1 / 2 + 1.0 / 2, !0 + 1, 3 < 2 < 1, 1 || 0 && 0,
    N > 3 ? K > 5 ? 1 : 2 : 3, 1 + 2 == 3, p' * p, sum(p .* p ./ (2 + p) .^ 2), sum(2 * p .* p / 3),
    1_000 * .5e-3 + 2. + 1E1, sum(-p .^ 2), (diag_matrix(2 + p) \ p * 2)[2]
  };
}
model { target += -dot_self(to_vector(r) .* x[1:22]) / 50; }
