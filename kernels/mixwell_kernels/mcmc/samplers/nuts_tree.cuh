// The trajectory of the No-U-Turn sampler, with multinomial selection (Hoffman and Gelman 2014; Betancourt 2017),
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

// The samplers that derive from it take the steps. It is given each new state, and says where the next starts.
struct NutsTree : SamplerBase {
  static constexpr int MAX_DEPTH = 15;
  struct Stack { Span levels[MAX_DEPTH]; };

  MW_INLINE NutsTree(i64 max_depth, void* stack) : max_depth(int(max_depth)), waiting(Levels(stack)) {}

  static constexpr int VECTORS = 9;
  template <class Visit> MW_INLINE void each_vector(Visit visit) {
    visit(far_end.point.position), visit(far_end.point.gradient), visit(far_end.momentum);
    visit(draw.position), visit(draw.gradient), visit(candidate.position), visit(candidate.gradient);
    visit(near_momentum), visit(momentum_sum);
  }

 protected:
  double end_energy;  // of the state from which the next step starts

  MW_INLINE void begin_tree(const Phase& z, real step_size, Uniforms& uniforms) {
    end_energy = far_energy = initial_energy = z.energy();
    outcome = {initial_energy, 0, 0, 0, false, false, false};
    far_end = z, draw = z.point, momentum_sum = z.momentum, log_weight = 0;
    step = uniforms.next() < real(0.5) ? step_size : -step_size;
    start_subtree(z);
  }

  // True to go on from z, which may now be the other end. Adds the state's acceptance to the outcome's.
  MW_INLINE bool add_state(Phase& z, double energy, Uniforms& uniforms) {
    end_energy = energy;
    if (!add_leaf(z, energy, uniforms)) return false;
    Vector first = z.momentum.copy(0), sum = z.momentum.copy(1);
    if (!merge_siblings(first, z.momentum, sum)) return false;
    if (++leaf < 1 << outcome.depth) return true;
    if (!join_subtree(z, first, sum, uniforms)) return false;
    if (uniforms.next() < real(0.5)) reverse_direction(z);
    start_subtree(z);
    return true;
  }

  MW_INLINE void finish_tree(Phase& z, int states) {
    z.point = draw;
    outcome.acceptance /= real(states);
  }

 private:
  int max_depth, leaf;
  Levels waiting;  // at each level, the finished subtree that has no sibling yet
  Phase far_end;
  Point draw, candidate;
  Vector near_momentum, momentum_sum;  // of the trajectory without the subtree in progress
  double initial_energy, candidate_energy, far_energy;
  real log_weight, subtree_log_weight;

  MW_INLINE void start_subtree(const Phase& z) { leaf = 0, near_momentum = z.momentum; }

  MW_INLINE void reverse_direction(Phase& z) {
    Phase end = far_end.copy();
    far_end = z, z = end, step = -step;
    const double energy = far_energy;
    far_energy = end_energy, end_energy = energy;
  }

  static MW_INLINE real log_add(real x, real y) {
    return mw::max(x, y) + mw::fast_log(1 + mw::fast_exp(-mw::abs(x - y)));
  }

  // Within a subtree, the candidate is a leaf chosen in proportion to its weight.
  MW_INLINE bool add_leaf(const Phase& z, double energy, Uniforms& uniforms) {
    real weight = real(initial_energy - energy);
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
