// The No-U-Turn sampler with multinomial selection (Hoffman and Gelman 2014; Betancourt 2017),
// built leaf by leaf without recursion.
#pragma once
#include "mcmc/samplers/transition.cuh"

// A run of consecutive states, in the order of their making: its end momenta and their total.
struct Span { Vector first, last, sum; };

#if STORED_VECTORS
struct Levels {
  real* memory;
  MW_INLINE explicit Levels(void* stack) : memory(static_cast<real*>(stack)) {}
  MW_INLINE Span operator[](int level) const {
    real* span = memory + level * 3 * Vector::SIZE;
    return {Vector::at(span), Vector::at(span + Vector::SIZE), Vector::at(span + 2 * Vector::SIZE)};
  }
};
#else
using Levels = Span*;
#endif

struct SamplerSettings { i64 max_depth; };

struct Sampler : SamplerBase {
  static constexpr int MAX_DEPTH = 15;
  struct Stack { Span levels[MAX_DEPTH]; };

  MW_INLINE Sampler(const SamplerSettings& settings, void* stack) : max_depth(int(settings.max_depth)), waiting(Levels(stack)) {}

  MW_INLINE void begin(Phase& z, real step_size, Uniforms& uniforms) {
    initial_energy = z.energy();
    outcome = {initial_energy, 0, 0, 0, false, false, false};
    far_end = z, draw = z.point, momentum_sum = z.momentum, log_weight = 0;
    step = uniforms.next() < real(0.5) ? step_size : -step_size;
    start_subtree(z);
  }

  MW_INLINE bool absorb(Phase& z, Uniforms& uniforms) {
    z.kick(step / 2);
    if (add_leaf(z, uniforms)) {
      Vector first = z.momentum.copy(0), sum = z.momentum.copy(1);
      if (merge_siblings(first, z.momentum, sum)) {
        if (++leaf < 1 << outcome.depth) {
          z.kick(step / 2);
          return false;
        }
        if (join_subtree(z, first, sum, uniforms)) {
          if (uniforms.next() < real(0.5)) reverse_direction(z);
          start_subtree(z);
          return false;
        }
      }
    }
    z.point = draw;
    outcome.acceptance /= real(outcome.steps);
    return true;
  }

  static constexpr int VECTORS = 9;
  template <class Visit> MW_INLINE void each_vector(Visit visit) {
    visit(far_end.point.position), visit(far_end.point.gradient), visit(far_end.momentum);
    visit(draw.position), visit(draw.gradient), visit(candidate.position), visit(candidate.gradient);
    visit(near_momentum), visit(momentum_sum);
  }

 private:
  int max_depth, leaf;
  Levels waiting;  // at each level, the finished subtree that has no sibling yet
  Phase far_end;
  Point draw, candidate;
  Vector near_momentum, momentum_sum;  // of the trajectory without the subtree in progress
  double initial_energy, candidate_energy;
  real log_weight, subtree_log_weight;

  MW_INLINE void start_subtree(Phase& z) {
    leaf = 0, near_momentum = z.momentum;
    z.kick(step / 2);
  }

  MW_INLINE void reverse_direction(Phase& z) {
    Phase end = far_end.copy();
    far_end = z, z = end, step = -step;
  }

  static MW_INLINE real log_add(real x, real y) {
    return mw::max(x, y) + mw::fast_log(1 + mw::fast_exp(-mw::abs(x - y)));
  }

  // Within a subtree, the candidate is a leaf chosen in proportion to its weight.
  MW_INLINE bool add_leaf(const Phase& z, Uniforms& uniforms) {
    double energy = z.energy();
    real weight = real(initial_energy - energy);
    ++outcome.steps;
    if ((outcome.divergent = diverged(-weight))) return false;
    outcome.acceptance += acceptance(-weight);
    subtree_log_weight = leaf ? log_add(subtree_log_weight, weight) : weight;
    if (leaf == 0 || uniforms.next() < mw::fast_exp(weight - subtree_log_weight))
      candidate = z.point, candidate_energy = energy;
    return true;
  }

  // Each trailing one in the leaf's number completes a subtree. False if any of those turns back.
  MW_INLINE bool merge_siblings(Vector& first, const Vector& last, Vector& sum) {
    int level = 0;
    MW_UNROLL_BY(1)
    for (; leaf >> level & 1; ++level) {
      const Span& earlier = waiting[level];
      if (turns_back(earlier.first, earlier.last, earlier.sum, first, last, sum)) return false;
      first = earlier.first;
      sum.add(1, earlier.sum);
    }
    if (level < outcome.depth) waiting[level].first = first, waiting[level].last = last, waiting[level].sum = sum;
    return true;
  }

  // The choice is biased towards the new subtree, which moves the draw further. True to go on.
  MW_INLINE bool join_subtree(const Phase& z, const Vector& first, const Vector& sum, Uniforms& uniforms) {
    ++outcome.depth;
    if (uniforms.next() < mw::fast_exp(subtree_log_weight - log_weight))
      draw = candidate, outcome.energy = candidate_energy, outcome.moved = true;
    log_weight = log_add(log_weight, subtree_log_weight);
    if (turns_back(far_end.momentum, near_momentum, momentum_sum, first, z.momentum, sum)) return false;
    momentum_sum.add(1, sum);
    outcome.hit_max_depth = outcome.depth == max_depth;
    return !outcome.hit_max_depth;
  }

  // Tests A + B, A with B's first state, and B with A's last. The first test alone misses a turn
  // when the length of the trajectory is close to a whole number of periods.
  static MW_INLINE bool turns_back(const Vector& a_first, const Vector& a_last, const Vector& a_sum,
                                   const Vector& b_first, const Vector& b_last, const Vector& b_sum) {
    real d0 = 0, d1 = 0, d2 = 0, d3 = 0, d4 = 0, d5 = 0;
    MW_SIMD(reduction(+ : d0, d1, d2, d3, d4, d5))
    FOR_OWNED(r) {
      real whole = a_sum[r] + b_sum[r], early = a_sum[r] + b_first[r], late = a_last[r] + b_sum[r];
      d0 += whole * a_first[r], d1 += whole * b_last[r];
      d2 += early * a_first[r], d3 += early * b_first[r];
      d4 += late * a_last[r], d5 += late * b_last[r];
    }
    real dots[6] = {d0, d1, d2, d3, d4, d5};
    Team::sum_each(dots);
    return !(dots[0] > 0 && dots[1] > 0 && dots[2] > 0 && dots[3] > 0 && dots[4] > 0 && dots[5] > 0);
  }
};
