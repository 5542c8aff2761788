// What the samplers share. A sampler is a state machine that stops wherever it needs a gradient, so
// that one source runs under either driver. Its header defines
//
//   struct SamplerSettings { ... };  // i64 and double fields, from the Python side's device_settings()
//   struct Sampler : SamplerBase {
//     Sampler(const SamplerSettings&, void* stack);
//     void begin(Phase& z, real step_size, Uniforms&);  // z has a fresh momentum: give it the first half kick
//     // z has drifted by `step` and has its new gradient. Returns false after kicking it for the next
//     // drift, or true once z is the next draw and `outcome` is filled in.
//     bool absorb(Phase& z, Uniforms&);
//     static constexpr int VECTORS;                     // its Vector members
//     template <class Visit> void each_vector(Visit);   // visits them, to place them in device memory
//   };
#pragma once
#include "runtime/vector.cuh"
#include "runtime/philox.cuh"

constexpr real DIVERGENT_ENERGY_ERROR = 1000;

struct Point {
  Vector position, gradient;  // the gradient is whitened
  double log_density;
};

struct Phase {
  Point point;
  Vector momentum;

  MW_INLINE Phase copy() const {
    return {{point.position.copy(0), point.gradient.copy(1), point.log_density}, momentum.copy(2)};
  }
  MW_INLINE void kick(real step) { momentum.add(step, point.gradient); }
  MW_INLINE double energy() const { return 0.5 * double(momentum.squared_norm()) - point.log_density; }
};

struct Outcome {
  double energy;
  real acceptance;
  int steps, depth;
  bool moved, divergent, hit_max_depth;
};

// STATISTICS in trace.py.
struct CommonStatistics { double lp, energy, acceptance_rate, step_size, n_steps, tree_depth, diverging; };

// A sampler may hide any of these defaults with its own.
struct SamplerBase {
  Outcome outcome;
  real step;  // of the next drift; negative to go back in time

  static constexpr bool FIXED_STEPS = false;
  struct Stack {};                      // vectors that are indexed at run time, and so cannot be in registers
  using Statistics = CommonStatistics;  // or a struct that adds doubles to it

  MW_INLINE bool wants_value() const { return true; }  // the log density, beside the next gradient
  MW_INLINE CommonStatistics statistics(const Point& draw) const {
    return {draw.log_density, outcome.energy, outcome.acceptance, mw::abs(step),
            double(outcome.steps), double(outcome.depth), double(outcome.divergent)};
  }
};

// A transition's uniform numbers, in order. The whole team reads the same ones.
struct Uniforms {
  mw::Random random;
  mw::Bits held;
  u32 taken;

  MW_INLINE real next() {
    if (taken % 4 == 0) held = random.bits(taken / 4);
    u32 word = held.word[0];
    held = {{held.word[1], held.word[2], held.word[3], 0}};
    ++taken;
    return mw::to_uniform<real>(word);
  }
};

MW_INLINE void draw_momentum(Vector& momentum, const mw::Random& random) {
  constexpr int CALLS = (OWNED + 3) / 4;
  real noise[4 * CALLS];
  MW_SIMD()
  MW_UNROLL_BY(CALLS <= 4 ? CALLS : 1)
  for (int j = 0; j < CALLS; ++j) {
    mw::Bits bits = random.bits(Vector::coordinate(j));
    mw::to_normals(bits.word[0], bits.word[1], noise[j], noise[CALLS + j]);
    mw::to_normals(bits.word[2], bits.word[3], noise[2 * CALLS + j], noise[3 * CALLS + j]);
  }
  FOR_OWNED(r) momentum[r] = Vector::exists(r) ? noise[r] : real(0);
}

// An energy that is NaN or infinite, in either direction, is a divergence.
MW_INLINE bool diverged(real energy_error) {
  return !(energy_error <= DIVERGENT_ENERGY_ERROR && mw::is_finite(energy_error));
}

MW_INLINE real acceptance(real energy_error) {
  return diverged(energy_error) ? real(0) : mw::fast_exp(mw::min(-energy_error, real(0)));
}
