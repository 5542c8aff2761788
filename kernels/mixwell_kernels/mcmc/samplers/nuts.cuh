// The No-U-Turn sampler: one leapfrog step from each state to the next.
#pragma once
#include "mcmc/samplers/nuts_tree.cuh"

struct SamplerSettings { i64 max_depth; };

struct Sampler : NutsTree {
  MW_INLINE Sampler(const SamplerSettings& settings, void* stack) : NutsTree(settings.max_depth, stack) {}

  MW_INLINE void begin(Phase& z, real step_size, Uniforms& uniforms) {
    begin_tree(z, step_size, uniforms);
    z.kick(step / 2);
  }

  MW_INLINE bool absorb(Phase& z, Uniforms& uniforms) {
    z.kick(step / 2);
    ++outcome.steps;
    if (add_state(z, z.energy(), uniforms)) {
      z.kick(step / 2);
      return false;
    }
    finish_tree(z, outcome.steps);
    return true;
  }
};
