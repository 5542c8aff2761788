// What the samplers share. A sampler is a state machine that stops wherever it needs a gradient:
//
//   begin(z, ...)   z has a fresh momentum. Gives it the first half kick.
//   absorb(z)       z has drifted by `step` and has its new gradient. Returns false after kicking it
//                   for the next drift, or true once z is the next draw and `outcome` is filled in.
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
  bool moved, divergent, cut_short;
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

template <class Sampler>
MW_INLINE void begin_transition(Sampler& sampler, Phase& z, Uniforms& uniforms, u64 seed, i64 chain, u32 iteration,
                                real step, double jitter) {
  draw_momentum(z.momentum, {seed, mw::Purpose::momentum, u64(chain), iteration});
  uniforms = {{seed, mw::Purpose::transition, u64(chain), iteration}, {}, 0};
  if (jitter != 0) step *= 1 + real(jitter) * (2 * uniforms.next() - 1);
  sampler.begin(z, step, uniforms);
}

// In the order of STATISTICS in trace.py.
MW_INLINE void write_statistics(double* to, const Point& point, const Outcome& outcome, real step) {
  to[0] = point.log_density, to[1] = outcome.energy, to[2] = outcome.acceptance, to[3] = mw::abs(step);
  to[4] = outcome.steps, to[5] = outcome.depth, to[6] = outcome.divergent;
}

// An energy that is NaN or infinite, in either direction, is a divergence.
MW_INLINE bool diverged(real energy_error) {
  return !(energy_error <= DIVERGENT_ENERGY_ERROR && mw::is_finite(energy_error));
}

MW_INLINE real acceptance(real energy_error) {
  return diverged(energy_error) ? real(0) : mw::fast_exp(mw::min(-energy_error, real(0)));
}
