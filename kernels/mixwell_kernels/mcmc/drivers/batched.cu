// Takes each chain from one gradient to the need for the next, wherever in its tree that is.
//
// Every finished transition goes into a ring, from which the host takes the iterations that all
// chains have made. A chain rests only when it is a whole ring ahead, or has no more to do.
#include "density/batched/gradient.cuh"
#include "mcmc/samplers/hmc.cuh"
#include "mcmc/metric.cuh"
#include "mcmc/samplers/nuts.cuh"
#include "mcmc/step_size.cuh"

struct SampleArgs {
  const real* before_constants;
  const int* before_indices;
  const real* after_constants;
  const int* after_indices;
  const double* settings;
  real* arenas;
  real* inputs;
  const double* totals;
  i64 arena_size;
  i64 capacity;

  u8* active;        // (capacity): whether the chain wants a gradient
  i64* parked;       // (chains, PARKED_WORDS), zero at first
  int* done;         // (chains)
  const int* limit;  // of iterations that a chain may have done

  // These are as in mcmc/sample.cu, but are only read.
  const real* positions;
  u64 seed;
  i64 first_iteration;
  i64 length;
  const real* scales;
  i64 scale_stride;
  const real* directions;
  const real* stretches;
  i64 rank;
  const double* step_sizes;
  double jitter;
  const float* tuning;
  double target_accept;

  // Each is (chains, ring, ...). Without tuning, there are neither gradients nor tuners.
  i64 ring;
  real* draws;
  real* gradients;
  float* tuners;
  double* statistics;  // those of trace.py, then whether the chain moved, and whether its tree was cut short
};

#if USE_NUTS
using Sampler = Nuts;
#else
using Sampler = Hmc;
#endif

enum class Status : int { fresh, starting, moving, resting };

// The scalars that last from one launch to the next.
struct alignas(16) Chain {
  Status status;
  int done;
  Sampler sampler;
  Phase z;
  Uniforms uniforms;
  StepSizeTuner tuner;
};
static_assert(sizeof(Chain) <= 8 * PARKED_WORDS);

// Assignment would copy the values of the vectors.
template <class T> MW_INLINE void copy_handles(T* to, const T& from) {
#ifdef __CUDACC__
  new (to) T(from);
#else
  __builtin_memcpy(static_cast<void*>(to), &from, sizeof(T));
#endif
}

MW_INLINE void record(const SampleArgs& a, const Chain& c) {
  const i64 row = chain_index() * a.ring + c.done % int(a.ring);
  c.z.point.position.store(a.draws + row * DIM);
  if (a.tuning) c.z.point.gradient.store(a.gradients + row * DIM);
  if (Team::lane() != 0) return;
  if (a.tuning) reinterpret_cast<StepSizeTuner*>(a.tuners)[row] = c.tuner;
  double* to = a.statistics + row * 9;
  write_statistics(to, c.z.point, c.sampler.outcome, c.sampler.step);
  to[7] = c.sampler.outcome.moved, to[8] = c.sampler.outcome.cut_short;
}

IN_CLUSTERS(sample, SampleArgs)
MW_KERNEL(sample, SampleArgs, THREADS, RESIDENT) {
  const i64 chain = chain_index();
  const int limit = *a.limit;
  real* arena = a.arenas + chain * a.arena_size;
  Chain* parked = reinterpret_cast<Chain*>(a.parked + chain * PARKED_WORDS);
  Chain c = *parked;
  if (c.status == Status::resting && c.done >= limit) return;
  Team::sync();  // every member has read the parked scalars

  // Places that the compiler knows tell it that no two vectors overlap.
  real* const spares = arena + SCRATCH;
  real* next = spares + Vector::SPARES * PADDED;
  auto place = [&](Vector& vector) { vector.move_to(next, spares), next += PADDED; };
  Metric metric{{}, a.directions, a.stretches, int(a.rank)};
  place(metric.scale), place(c.z.momentum);
  c.z.point.position.move_to(arena, spares), c.z.point.gradient.move_to(arena + PADDED, spares);
  if (c.status == Status::fresh) {
#if USE_NUTS
    const Sampler sampler(int(a.length), Levels{next + Nuts::VECTORS * PADDED});
#else
    const Sampler sampler(int(a.length));
#endif
    copy_handles(&c.sampler, sampler);
  }
  c.sampler.each_vector(place);

  if (c.status == Status::fresh) {
    metric.scale.load(a.scales + chain * a.scale_stride);
    c.z.point.position.load(a.positions + chain * DIM);
    if (a.tuning) c.tuner = reinterpret_cast<const StepSizeTuner*>(a.tuning)[chain];
    c.status = Status::starting;
  } else if (c.status != Status::resting) {
    c.z.point.log_density = finish_gradient(a, arena);
    metric.whiten(c.z.point.gradient);
    if (c.status == Status::starting) {
      c.status = Status::resting;
    } else if (c.sampler.absorb(c.z, c.uniforms)) {
      if (a.tuning) c.tuner.update(float(c.sampler.outcome.acceptance), float(a.target_accept));
      record(a, c);
      ++c.done, c.status = Status::resting;
    }
  }
  if (c.status == Status::resting && c.done < limit) {
    const real step = a.tuning ? real(mw::fast_exp(c.tuner.log_step)) : real(a.step_sizes[chain]);
    begin_transition(c.sampler, c.z, c.uniforms, a.seed, chain, u32(a.first_iteration + c.done), step, a.jitter);
    c.status = Status::moving;
  }
  if (c.status == Status::moving) metric.drift(c.z.point.position, c.sampler.step, c.z.momentum);
  if (Team::lane() == 0) {
    copy_handles(parked, c);
    a.done[chain] = c.done, a.active[chain] = c.status != Status::resting;
  }
  if (c.status != Status::resting) ask_rows(a, arena);
}
