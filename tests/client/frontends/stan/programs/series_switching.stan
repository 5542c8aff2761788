data { int T; vector[T] series; }
parameters { real threshold; vector[2] slope; }
model {
  int regime = 1;
  real level = 0;
  real product = 1;
  for (t in 1:T) {
    level = slope[regime] * level + series[t];
    regime = level > threshold ? 2 : 1;
    product *= 1 + 0.01 * level;
    if (level > 1.9 + threshold) break;
    target += -square(level);
  }
  target += product + regime;
}
