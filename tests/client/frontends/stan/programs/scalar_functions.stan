parameters { real a; real<lower=0> b; real<lower=0, upper=1> p; }
transformed parameters {
  array[41] real unary = {
    cbrt(a), exp2(a), log2(b), log10(b), expm1(a), log1p(b), log1m(p), tan(a), asin(p), acos(p), atan(a), sinh(a),
    cosh(a), asinh(a), acosh(1 + b), atanh(p), erf(a), erfc(a), inv_erfc(p), Phi(a), Phi_approx(a), inv_Phi(p),
    tgamma(b), lgamma(b), digamma(b), logit(p), inv_cloglog(a), log1p_exp(a), log1m_exp(-b), log_inv_logit(a),
    log1m_inv_logit(a), inv(b), inv_sqrt(b), inv_square(b), floor(9 * a), ceil(9 * a), round(9 * a), trunc(9 * a),
    step(a), std_normal_log_qf(-b), abs(a) + sqrt(b) + sin(a) * cos(a) + pi() + e() + sqrt2() + log2() + log10()
  };
  array[26] real binary = {
    pow(b, a), atan2(a, b - 1), hypot(a, b), fmod(9 * a, b), fmin(a, p), fmax(a, not_a_number()), fdim(b, p),
    lmultiply(a, b), lbeta(b, p), beta(b, p), lchoose(b + 4, p), gamma_p(b, p), gamma_q(b, p), owens_t(a, 3 * b),
    log_diff_exp(b + 1, p), log_inv_logit_diff(b + 1, p), binary_log_loss(1, p), ldexp(a, 3), fma(a, b, p),
    falling_factorial(b + 4, 3), rising_factorial(b, 3), log_rising_factorial(b, p), log_falling_factorial(b + 3, p),
    modified_bessel_first_kind(2, b) + log_modified_bessel_first_kind(1.5, b), inc_beta(b, 2 * b, p), lmgamma(3, b + 2)
  };
}
model { target += sum(unary) + sum(binary); }
generated quantities {
  array[7] real of_draws = {
    trigamma(b), lambert_w0(b), bessel_first_kind(1, b), bessel_second_kind(0, b), modified_bessel_second_kind(2, b),
    inv_inc_beta(b, 2, p), hypergeometric_2F1(1, b, 3, p)
  };
  array[7] int whole = {choose(9, 4), to_int(-9 * b), abs(-3), int_step(a), is_inf(b / 0), is_nan(log(-b)), min(3, -2)};
}
