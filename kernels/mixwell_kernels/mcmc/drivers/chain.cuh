// What both drivers need of a chain. The program has included a sampler before this.
#pragma once
#include "mcmc/metric.cuh"
#include "mcmc/step_size.cuh"

struct ChainArgs : SamplerSettings {
  real* positions;  // (chains, DIM)
  u64 seed;
  i64 first_iteration;

  const real* scales;  // (DIM), or (chains, DIM) if scale_stride is DIM
  i64 scale_stride;
  const real* directions;
  const real* stretches;
  i64 rank;

  const double* step_sizes;  // (chains), unless tuners are given
  double jitter;
  float* tuners;  // (chains) of StepSizeTuner, which adapt the step sizes; or null
  double target_accept;
};

// Every transition has random numbers of its own, so that it does not matter where launches end.
MW_INLINE void begin_transition(const ChainArgs& a, u64 seed, i64 chain, int done, real step, Sampler& sampler, Phase& z,
                                Uniforms& uniforms) {
  const u32 iteration = u32(a.first_iteration + done);
  draw_momentum(z.momentum, {seed, mw::Purpose::momentum, u64(chain), iteration});
  uniforms = {{seed, mw::Purpose::transition, u64(chain), iteration}, {}, 0};
  if (a.jitter != 0) step *= 1 + real(a.jitter) * (2 * uniforms.next() - 1);
  sampler.begin(z, step, uniforms);
}
