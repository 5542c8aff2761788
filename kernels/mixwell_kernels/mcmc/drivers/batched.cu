// Takes each chain from one gradient to the need for the next, wherever in its transition that is.
//
// Every finished transition goes into a ring, from which the host takes the iterations that all
// chains have made. A chain rests only when it is a whole ring ahead, or has no more to do.
#include "density/batched/gradient.cuh"
#include "mcmc/drivers/chain.cuh"

constexpr int SAVED_WORDS = 96;

struct Transition {
  Sampler::Statistics statistics;
  double moved, hit_max_depth;
};

// The positions and tuners of ChainArgs are only read.
struct SampleArgs : ArenaArgs, ChainArgs {
  u8* active;        // (capacity): whether the chain wants a gradient
  i64* saved;        // (chains, SAVED_WORDS): a Chain for each, zero at first
  int* done;         // (chains)
  const int* limit;  // of iterations that a chain may have done

  // Each is (chains, ring, ...). Without tuners, there are neither gradients nor a history.
  i64 ring;
  real* draws;
  real* gradients;
  float* tuner_history;
  double* transitions;  // of Transition
};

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
static_assert(sizeof(Chain) <= 8 * SAVED_WORDS);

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
  if (a.tuners) c.z.point.gradient.store(a.gradients + row * DIM);
  if (Team::lane() != 0) return;
  if (a.tuners) reinterpret_cast<StepSizeTuner*>(a.tuner_history)[row] = c.tuner;
  const Outcome& outcome = c.sampler.outcome;
  reinterpret_cast<Transition*>(a.transitions)[row] = {
      c.sampler.statistics(c.z.point), double(outcome.moved), double(outcome.hit_max_depth)};
}

IN_CLUSTERS(sample, SampleArgs)
MW_KERNEL(sample, SampleArgs, THREADS, RESIDENT) {
  const i64 chain = chain_index();
  const int limit = *a.limit;
  real* arena = a.arenas + chain * a.arena_size;
  Chain* saved = reinterpret_cast<Chain*>(a.saved + chain * SAVED_WORDS);
  Chain c = *saved;
  if (c.status == Status::resting && c.done >= limit) return;
  Team::sync();  // every member has read the saved scalars

  // Places that the compiler knows tell it that no two vectors overlap.
  real* const spares = arena + SCRATCH;
  real* next = spares + Vector::SPARES * PADDED;
  auto place = [&](Vector& vector) { vector.move_to(next, spares), next += PADDED; };
  Metric metric{{}, a.directions, a.stretches, int(a.rank)};
  place(metric.scale), place(c.z.momentum);
  c.z.point.position.move_to(arena, spares), c.z.point.gradient.move_to(arena + PADDED, spares);
  if (c.status == Status::fresh) {
    const Sampler sampler(a, next + Sampler::VECTORS * PADDED);
    copy_handles(&c.sampler, sampler);
  }
  c.sampler.each_vector(place);

  if (c.status == Status::fresh) {
    metric.scale.load(a.scales + chain * a.scale_stride);
    c.z.point.position.load(a.positions + chain * DIM);
    if (a.tuners) c.tuner = reinterpret_cast<const StepSizeTuner*>(a.tuners)[chain];
    c.status = Status::starting;
  } else if (c.status != Status::resting) {
    c.z.point.log_density = finish_gradient(a, arena);
    metric.whiten(c.z.point.gradient);
    if (c.status == Status::starting) {
      c.status = Status::resting;
    } else if (c.sampler.absorb(c.z, c.uniforms)) {
      if (a.tuners) c.tuner.update(float(c.sampler.outcome.acceptance), float(a.target_accept));
      record(a, c);
      ++c.done, c.status = Status::resting;
    }
  }
  if (c.status == Status::resting && c.done < limit) {
    const real step = a.tuners ? real(mw::fast_exp(c.tuner.log_step)) : real(a.step_sizes[chain]);
    begin_transition(a, a.seed, chain, c.done, step, c.sampler, c.z, c.uniforms);
    c.status = Status::moving;
  }
  if (c.status == Status::moving) metric.drift(c.z.point.position, c.sampler.step, c.z.momentum);
  if (Team::lane() == 0) {
    copy_handles(saved, c);
    a.done[chain] = c.done, a.active[chain] = c.status != Status::resting;
  }
  if (c.status != Status::resting) write_row_inputs(a, arena);
}
