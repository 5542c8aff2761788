// Runs whole transitions of many chains, one team to a chain, each at its own pace.
//
// A chain's only state is its position. The loop has one place where the density is evaluated, so
// the gradient that a launch starts from has the bits that the last launch ended with.
#include "mcmc/samplers/hmc.cuh"
#include "mcmc/metric.cuh"
#include "mcmc/samplers/nuts.cuh"
#include "mcmc/step_size.cuh"

struct SampleArgs {
  const real* constants;
  const int* indices;
  real* workspace;
  real* positions;  // (chains, DIM), updated in place
  bool* accepted;   // (chains), of the last transition
  i64 chains;
  u64 seed;
  i64 first_iteration;
  i64 iterations;
  i64 length;  // HMC's leapfrog steps, or NUTS's greatest depth

  const real* scales;  // (DIM), or (chains, DIM) if scale_stride is DIM
  i64 scale_stride;
  const real* directions;
  const real* stretches;
  i64 rank;

  const double* step_sizes;  // (chains), unless tuning is given
  double jitter;
  float* tuning;  // (chains) of StepSizeTuner; adapts the step size
  double target_accept;

  i64* totals;  // leapfrog steps (NUTS only), divergences, trees cut short; added to

  u64 brake;  // 0, or the address of an int that abandons the launch once it is set; see brake.py
  i64 brake_period;

  // Every thin-th transition is kept, from first_kept on. Each array is (chains, kept, ...) or null.
  i64 first_kept;
  i64 thin;
  i64 kept;
  real* draws;
  real* gradients;     // whitened
  double* statistics;  // in the order of STATISTICS in trace.py
};

MW_INLINE void add_count(i64* total, i64 count) {
  if (count == 0) return;
#if MW_GPU
  atomicAdd(reinterpret_cast<u64*>(total), u64(count));
#else
  __atomic_fetch_add(total, count, __ATOMIC_RELAXED);
#endif
}

MW_INLINE bool braked(const SampleArgs& a) {
  return a.brake && Team::sum(Team::lane() == 0 ? *reinterpret_cast<const volatile int*>(a.brake) : 0);
}

MW_INLINE void keep(const SampleArgs& a, i64 row, const Point& point, const Outcome& outcome, real step) {
  point.position.store(a.draws + row * DIM);
  if (a.gradients) point.gradient.store(a.gradients + row * DIM);
  if (Team::lane() == 0) write_statistics(a.statistics + row * 7, point, outcome, step);
}

template <class Sampler>
MW_INLINE void run_chain(const SampleArgs& a, i64 chain, Density& density, Sampler& sampler) {
  Metric metric{{}, a.directions, a.stretches, int(a.rank)};
  metric.scale.load(a.scales + chain * a.scale_stride);
  StepSizeTuner tuner{};
  if (a.tuning) tuner = reinterpret_cast<const StepSizeTuner*>(a.tuning)[chain];
  const real fixed_step = real(a.step_sizes[chain]);
  Phase z;
  z.point.position.load(a.positions + chain * DIM);
  Uniforms uniforms{};
  i64 steps = 0;
  int done = -1, kept = 0, next_kept = int(a.first_kept), divergences = 0, cut_short = 0;
  int unbraked = 0;

  for (;;) {
    if (COSTLY && ++unbraked == int(a.brake_period)) {
      if (braked(a)) return;
      unbraked = 0;
    }
    const bool wants_value = done < 0 || sampler.wants_value();
    z.point.log_density = density.evaluate(z.point.position, z.point.gradient, wants_value);
    metric.whiten(z.point.gradient);
    if (done < 0 || sampler.absorb(z, uniforms)) {
      if (done >= 0) {
        const Outcome& outcome = sampler.outcome;
        steps += outcome.steps, divergences += outcome.divergent, cut_short += outcome.cut_short;
        if (a.tuning) tuner.update(float(outcome.acceptance), float(a.target_accept));
        if (a.draws && done == next_kept) {
          keep(a, chain * a.kept + kept++, z.point, outcome, sampler.step);
          next_kept += int(a.thin);
        }
      }
      if (++done == a.iterations) break;

      const real step = a.tuning ? real(mw::fast_exp(tuner.log_step)) : fixed_step;
      begin_transition(sampler, z, uniforms, a.seed, chain, u32(a.first_iteration + done), step, a.jitter);
    }
    metric.drift(z.point.position, sampler.step, z.momentum);
  }

  z.point.position.store(a.positions + chain * DIM);
  Team::sync();  // every member has read its tuner
  if (Team::lane() != 0) return;
  a.accepted[chain] = sampler.outcome.moved;
  if (a.tuning) reinterpret_cast<StepSizeTuner*>(a.tuning)[chain] = tuner;
  if (USE_NUTS) add_count(a.totals, steps);
  add_count(a.totals + 1, divergences);
  add_count(a.totals + 2, cut_short);
}

MW_KERNEL(sample, SampleArgs, BLOCK) {
  Density density(a.constants, a.indices, team_scratch(a.workspace));
#if !USE_NUTS
  Hmc sampler(int(a.length));
#elif MW_GPU
  Span waiting[MAX_DEPTH];
  Nuts sampler(int(a.length), waiting);
#else
  // Too large for a thread's stack when DIM is large.
  Nuts sampler(int(a.length), reinterpret_cast<Span*>(mw::shared_memory<real>() + SCRATCH));
#endif
  for (i64 chain = Team::index(); chain < a.chains && !braked(a); chain += Team::count())
    run_chain(a, chain, density, sampler);
}
