// Hamiltonian Monte Carlo with a fixed number of leapfrog steps (Neal 2011).
#pragma once
#include "mcmc/samplers/transition.cuh"

struct SamplerSettings { i64 num_steps; };

struct Sampler : SamplerBase {
  static constexpr bool FIXED_STEPS = true;
  static constexpr int VECTORS = 2;

  MW_INLINE Sampler(const SamplerSettings& settings, void*) {
    outcome.steps = int(settings.num_steps), outcome.depth = 0, outcome.hit_max_depth = false;
  }

  MW_INLINE void begin(Phase& z, real step_size, Uniforms&) {
    step = step_size;
    start = z.point, remaining = outcome.steps, outcome.energy = z.energy();
    z.kick(step / 2);
  }

  MW_INLINE bool wants_value() const { return remaining == 1; }

  MW_INLINE bool absorb(Phase& z, Uniforms& uniforms) {
    z.kick(--remaining ? step : step / 2);
    if (remaining) return false;
    double energy = z.energy();
    real error = real(energy - outcome.energy);
    outcome.divergent = diverged(error);
    outcome.acceptance = acceptance(error);
    outcome.moved = uniforms.next() < outcome.acceptance;
    if (outcome.moved) outcome.energy = energy;
    else z.point = start;
    return true;
  }

  template <class Visit> MW_INLINE void each_vector(Visit visit) { visit(start.position), visit(start.gradient); }

 private:
  Point start;
  int remaining = 0;
};
