// Runs whole transitions of many chains, one team to a chain, each at its own pace.
//
// A chain's only state is its position. The loop has one place where the density is evaluated, so
// the gradient that a launch starts from has the bits that the last launch ended with.
#include "density/fused/arguments.cuh"
#include "mcmc/drivers/chain.cuh"

struct Totals { i64 steps, divergences, max_depth_hits, cancelled; };

constexpr int CHAINS_FOR_EACH_READ = MW_GPU ? 256 : 1;  // of the cancel flag, as chains begin

struct SampleArgs : DensityArgs, ChainArgs {
  i64 chains;
  i64 iterations;
  bool* accepted;  // (chains), of the last transition
  i64* totals;     // one Totals, added to

  // With SETS, a data set's chains have a seed and directions of their own. `rank` is then the room for those.
  const i64* set_seeds;
  const i64* set_ranks;

  u64 cancel_flag;    // 0, or the address of an int that abandons the launch once it is set
  i64 cancel_period;  // gradients between two reads of it

  // Every thin-th transition is kept, from first_kept on. Each array is (chains, kept, ...) or null.
  i64 first_kept;
  i64 thin;
  i64 kept;
  real* draws;
  real* gradients;     // whitened
  double* statistics;  // of Sampler::Statistics
};

MW_INLINE void add_count(i64* total, i64 count) {
  if (count == 0) return;
#if MW_GPU
  atomicAdd(reinterpret_cast<u64*>(total), u64(count));
#else
  __atomic_fetch_add(total, count, __ATOMIC_RELAXED);
#endif
}

// Reads of the host's flag queue on the bus, so whoever finds it set tells the others through device memory.
MW_INLINE bool cancelled(const SampleArgs& a, bool ask_host) {
  if (!a.cancel_flag) return false;
  int is_set = 0;
  if (Team::lane() == 0) {
    volatile i64& told = reinterpret_cast<Totals*>(a.totals)->cancelled;
    if (ask_host && *reinterpret_cast<const volatile int*>(a.cancel_flag)) told = 1;
    is_set = int(told);
  }
  return Team::sum(is_set);
}

MW_INLINE void keep(const SampleArgs& a, i64 row, const Point& point, const Sampler& sampler) {
  point.position.store(a.draws + row * DIM);
  if (a.gradients) point.gradient.store(a.gradients + row * DIM);
  if (Team::lane() == 0) reinterpret_cast<Sampler::Statistics*>(a.statistics)[row] = sampler.statistics(point);
}

// Inlined, a C++ compiler may give the first pass of the loop a copy of this, which rounds differently.
#if MW_GPU
MW_INLINE
#else
MW_NOINLINE
#endif
void evaluate(Density& density, Metric& metric, Point& point, bool wants_value) {
  point.log_density = density.evaluate(point.position, point.gradient, wants_value);
  metric.whiten(point.gradient);
}

MW_INLINE void run_chain(const SampleArgs& a, i64 chain, Density& density, Sampler& sampler) {
  const i64 set = SETS ? chain / a.set_size : 0;
  Metric metric{{}, a.directions + set * a.rank * DIM, a.stretches + set * a.rank, int(SETS ? a.set_ranks[set] : a.rank)};
  metric.scale.load(a.scales + chain * a.scale_stride);
  StepSizeTuner tuner{};
  if (a.tuners) tuner = reinterpret_cast<const StepSizeTuner*>(a.tuners)[chain];
  const real fixed_step = real(a.step_sizes[chain]);
  Phase z;
  z.point.position.load(a.positions + chain * DIM);
  Uniforms uniforms{};
  i64 steps = 0;
  int done = -1, kept = 0, next_kept = int(a.first_kept), divergences = 0, max_depth_hits = 0;
  int since_check = 0;

  for (;;) {
    // With a cheap density the longest trajectory ends in a fraction of a second, so a check between chains is enough.
    if (COSTLY && ++since_check == int(a.cancel_period)) {
      if (cancelled(a, true)) return;
      since_check = 0;
    }
    const bool wants_value = done < 0 || sampler.wants_value();
    evaluate(density, metric, z.point, wants_value);
    if (done < 0 || sampler.absorb(z, uniforms)) {
      if (done >= 0) {
        const Outcome& outcome = sampler.outcome;
        steps += outcome.steps, divergences += outcome.divergent, max_depth_hits += outcome.hit_max_depth;
        if (a.tuners) tuner.update(float(outcome.acceptance), float(a.target_accept));
        if (a.draws && done == next_kept) {
          keep(a, chain * a.kept + kept++, z.point, sampler);
          next_kept += int(a.thin);
        }
      }
      if (++done == a.iterations) break;
      const real step = a.tuners ? real(mw::fast_exp(tuner.log_step)) : fixed_step;
      begin_transition(a, SETS ? a.set_seeds[set] : a.seed, chain - set * a.set_size, done, step, sampler, z, uniforms);
    }
    metric.drift(z.point.position, sampler.step, z.momentum);
  }

  z.point.position.store(a.positions + chain * DIM);
  Team::sync();  // every member has read its tuner
  if (Team::lane() != 0) return;
  a.accepted[chain] = sampler.outcome.moved;
  if (a.tuners) reinterpret_cast<StepSizeTuner*>(a.tuners)[chain] = tuner;
  Totals* totals = reinterpret_cast<Totals*>(a.totals);
  if (!Sampler::FIXED_STEPS) add_count(&totals->steps, steps);
  add_count(&totals->divergences, divergences);
  add_count(&totals->max_depth_hits, max_depth_hits);
}

MW_KERNEL(sample, SampleArgs, BLOCK) {
  #if MW_GPU
  Sampler::Stack stack;
  Sampler sampler(a, &stack);
#else
  Sampler sampler(a, mw::shared_memory<real>() + a.scratch_size);  // with a large DIM, a thread's own stack is too small
#endif
  for (i64 chain = Team::index(); chain < a.chains && !cancelled(a, chain % CHAINS_FOR_EACH_READ == 0); chain += Team::count()) {
    Density density = team_density(a, SETS ? chain / a.set_size : 0);
    run_chain(a, chain, density, sampler);
  }
}
