// NUTS whose steps adapt within a trajectory: WALNUTS (Bou-Rabee, Carpenter, Kleppe and Liu 2025).
//
// States are one *stride* apart. A stride is taken in 1, 2, 4, ... leapfrog steps: the fewest over which the
// energy stays within a tolerance. If the way back would have been taken in fewer, the trajectory could not
// be built from its other end, so it stops there. That keeps the posterior invariant.
#pragma once
#include "mcmc/samplers/nuts_tree.cuh"

struct SamplerSettings {
  i64 max_depth;
  i64 max_halvings;
  double energy_tolerance;
};

struct Sampler : NutsTree {
  struct Statistics : CommonStatistics { double step_halvings; };

  MW_INLINE Sampler(const SamplerSettings& settings, void* stack)
      : NutsTree(settings.max_depth, stack), max_halvings(int(settings.max_halvings)), tolerance(real(settings.energy_tolerance)) {}

  MW_INLINE void begin(Phase& z, real step_size, Uniforms& uniforms) {
    begin_tree(z, step_size, uniforms);
    states = most_halvings = 0;
    begin_stride(z);
    z.kick(step / 2);
  }

  MW_INLINE bool absorb(Phase& z, Uniforms& uniforms) {
    z.kick(step / 2);
    ++outcome.steps;
    const double energy = z.energy();
    const real change = real(energy - end_energy);
    lowest = mw::min(lowest, change), highest = mw::max(highest, change);
    const bool is_finite = mw::is_finite(change), is_smooth = is_finite && highest - lowest <= tolerance;
    const bool is_last_try = !going_back && halvings == max_halvings;
    bool arrived = false, stops = false;
    // Without halvings it is plain NUTS, which far from the posterior gains by steps that lose much energy.
    if (is_last_try && (!is_finite || (max_halvings && diverged(highest - lowest)))) {
      stops = outcome.divergent = true;
    } else if (is_smooth || is_last_try) {
      if (--steps_left == 0) {
        if (!(stops = going_back)) {
          end_energy = energy;
          if (!(arrived = halvings == 0)) anchor = z, going_back = true, begin_try(halvings - 1);
        }
      }
    } else {
      z = anchor;
      if (!(arrived = going_back && halvings == 0)) begin_try(going_back ? halvings - 1 : halvings + 1);
    }
    if (arrived || stops) {
      // The step size is tuned as if a stride that needed halving had been rejected.
      const real acceptance = outcome.acceptance;
      ++states, step = stride;
      stops = stops || !add_state(z, end_energy, uniforms);
      if (going_back) outcome.acceptance = acceptance;
      if (stops) {
        finish_tree(z, states);
        return true;
      }
      begin_stride(z);
    }
    z.kick(step / 2);
    return false;
  }

  MW_INLINE Statistics statistics(const Point& draw) const { return {NutsTree::statistics(draw), double(most_halvings)}; }

  static constexpr int VECTORS = NutsTree::VECTORS + 3;
  template <class Visit> MW_INLINE void each_vector(Visit visit) {
    NutsTree::each_vector(visit);
    visit(anchor.point.position), visit(anchor.point.gradient), visit(anchor.momentum);
  }

 private:
  int max_halvings;
  real tolerance;
  Phase anchor;  // where each try starts: the stride's first state, or on the way back, its last
  real stride;
  real lowest, highest;  // energy in this try, from the anchor's
  int states, halvings, most_halvings, steps_left;
  bool going_back;

  MW_INLINE void begin_stride(const Phase& z) {
    anchor = z, stride = step, going_back = false;
    halvings = 0, steps_left = 1, lowest = highest = 0;
  }

  MW_INLINE void begin_try(int times) {
    halvings = times, steps_left = 1 << times, lowest = highest = 0;
    most_halvings = mw::max(most_halvings, times);
    step = (going_back ? -stride : stride) / real(steps_left);
  }
};
