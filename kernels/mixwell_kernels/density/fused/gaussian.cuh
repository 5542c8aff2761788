// A normal with diagonal covariance. No coordinate depends on another, so it runs from registers,
// several times quicker than generated code, which passes vectors through scratch memory.
// Constants: the means, the precisions, then the log density at the mean.
#pragma once
#include "runtime/vector.cuh"

struct Density {
  Vector mean, precision;
  real peak;

  MW_INLINE Density(const real* constants, const int*, real*, real*) : peak(constants[2 * DIM]) {
    mean.load(constants);
    precision.load(constants + DIM);
  }

  MW_INLINE double evaluate(const Vector& position, Vector& gradient, bool wants_value) const {
    FOR_OWNED(r) gradient[r] = (mean[r] - position[r]) * precision[r];
    if (!wants_value) return 0;
    real distance = 0;
    MW_SIMD(reduction(+ : distance))
    FOR_OWNED(r) distance += (mean[r] - position[r]) * gradient[r];
    return double(peak) - 0.5 * double(Team::sum(distance));
  }
};
