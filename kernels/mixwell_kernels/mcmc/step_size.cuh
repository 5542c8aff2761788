// Dual averaging of a chain's step size (Hoffman and Gelman 2014, section 3.2).
#pragma once
#include "runtime/math.cuh"

// state.py lists these fields too.
struct StepSizeTuner {
  float log_step, log_average, shortfall, log_anchor, count;

  MW_INLINE void update(float acceptance, float target) {
    constexpr float SHRINKAGE = 0.05f, DELAY = 10, FORGETTING = 0.75f, BOUND = 60;
    count += 1;
    shortfall += (target - acceptance - shortfall) / (count + DELAY);
    log_step = mw::min(mw::max(log_anchor - mw::fast_sqrt(count) / SHRINKAGE * shortfall, -BOUND), BOUND);
    log_average += mw::fast_exp(-FORGETTING * mw::fast_log(count)) * (log_step - log_average);
  }
};
