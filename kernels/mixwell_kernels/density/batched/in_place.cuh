// What code that is generated for a chain's arena needs before it.
#pragma once
#include "runtime/vector.cuh"

// Stands for the position and the gradient, which lie where that code wants them already.
struct InPlace {
  MW_INLINE void store(real*) const {}
  MW_INLINE void load(const real*) {}
};

// A shared scalar's rounding error is the same in every row, so a million rows would multiply it.
// This puts it back into the value, to first order.
MW_INLINE double rounding_of(const real* arena, int input, double exact) {
  const double lost = exact - double(arena[INPUTS_AT + input]), effect = lost * double(arena[ADJOINTS_AT + input]);
  return mw::abs(lost) <= 1e-5 * mw::abs(exact) && mw::is_finite(effect) ? effect : 0.0;
}
