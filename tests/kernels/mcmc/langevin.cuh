// Metropolis-adjusted Langevin, written as a newcomer to the sampler seam would write it.
#pragma once
#include "mcmc/samplers/transition.cuh"

struct SamplerSettings { double stretch; };

struct Sampler : SamplerBase {
  static constexpr int VECTORS = 2;
  struct Statistics : CommonStatistics { double energy_error; };

  MW_INLINE Sampler(const SamplerSettings& settings, void*) : stretch(real(settings.stretch)) {}

  MW_INLINE void begin(Phase& z, real step_size, Uniforms&) {
    step = stretch * step_size, start = z.point;
    outcome = {z.energy(), 0, 1, 0, false, false, false};
    z.kick(step / 2);
  }

  MW_INLINE bool absorb(Phase& z, Uniforms& uniforms) {
    z.kick(step / 2);
    error = real(z.energy() - outcome.energy);
    outcome.divergent = diverged(error), outcome.acceptance = acceptance(error);
    outcome.moved = uniforms.next() < outcome.acceptance;
    if (!outcome.moved) z.point = start;
    return true;
  }

  MW_INLINE Statistics statistics(const Point& draw) const { return {SamplerBase::statistics(draw), error}; }
  template <class Visit> MW_INLINE void each_vector(Visit visit) { visit(start.position), visit(start.gradient); }

 private:
  Point start;
  real stretch, error;
};
