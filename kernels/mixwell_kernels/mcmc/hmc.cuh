// Hamiltonian Monte Carlo with a fixed number of leapfrog steps (Neal 2011).
#pragma once
#include "mcmc/transition.cuh"

struct Hmc {
  Outcome outcome;
  real step;
  real threshold;  // the uniform number that decides acceptance

  MW_INLINE explicit Hmc(int num_steps) { outcome.steps = num_steps, outcome.depth = 0, outcome.cut_short = false; }

  MW_INLINE void begin(Phase& z, real step_size, Uniforms& uniforms) {
    step = step_size, threshold = uniforms.next();
    start = z.point, remaining = outcome.steps, outcome.energy = z.energy();
    z.kick(step / 2);
  }

  MW_INLINE bool wants_value() const { return remaining == 1; }

  MW_INLINE void absorb_inner(Phase& z) {
    --remaining;
    z.kick(step);
  }

  MW_INLINE bool absorb(Phase& z, Uniforms&) {
    if (!wants_value()) {
      absorb_inner(z);
      return false;
    }
    z.kick(step / 2);
    double energy = z.energy();
    real error = real(energy - outcome.energy);
    outcome.divergent = diverged(error);
    outcome.acceptance = outcome.divergent ? real(0) : mw::fast_exp(mw::min(-error, real(0)));
    outcome.moved = threshold < outcome.acceptance;
    if (outcome.moved) outcome.energy = energy;
    else z.point = start;
    return true;
  }

 private:
  Point start;
  int remaining = 0;
};
