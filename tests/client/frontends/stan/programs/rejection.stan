functions {
  real checked_log(real x) {
    if (x <= 0) reject("x must be positive, and is ", x);
    return log(x);
  }
}
parameters { real a; real b; }
model {
  print("a is ", a);
  if (a > 5) fatal_error("too large");
  profile("all") {
    if (a > 0) target += checked_log(a) + multi_normal_lpdf([b, a]' | [0, 0]', [[a, 0], [0, 1]]);
    target += checked_log(b + 0.1) + normal_lpdf(a | 0, b + 0.2);
  }
}
