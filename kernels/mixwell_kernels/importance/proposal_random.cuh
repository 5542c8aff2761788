// The random numbers of one draw from a proposal.
#pragma once
#include "runtime/philox.cuh"

struct ProposalRandom {
  u64 seed;
  i64 row;

  MW_INLINE mw::Bits noise_bits(int quad) const {
    return mw::Random{seed, mw::Purpose::proposal_draw, u64(row), 0}.bits(quad);
  }
  MW_INLINE int component(const double* cumulative_weights, int count) const {
    if (count == 1) return 0;
    mw::Bits bits = mw::Random{seed, mw::Purpose::proposal_draw, u64(row), 1}.bits(0);
    double uniform = mw::to_uniform<double>(bits.word[0]);
    int low = 0, high = count - 1;
    while (low < high) {
      int middle = (low + high) / 2;
      if (uniform < cumulative_weights[middle]) high = middle;
      else low = middle + 1;
    }
    return low;
  }
};
