// Philox4x32-10 (Salmon et al. 2011). A random number is a pure function of its address:
// seed, purpose, stream (a chain or a row), iteration and index. Nothing carries state.
#pragma once
#include "runtime/math.cuh"

namespace mw {

// Values are part of what a seed means: add to the end, and never renumber.
enum class Purpose : u32 {
  momentum, transition, initial_point, latent_noise, component_choice, proposal_draw, mixture_start,
  mixture_draw,
};

struct Bits { u32 word[4]; };

MW_INLINE Bits philox(Bits counter, u64 key) {
  u32 c0 = counter.word[0], c1 = counter.word[1], c2 = counter.word[2], c3 = counter.word[3];
  u32 k0 = u32(key), k1 = u32(key >> 32);
  MW_UNROLL
  for (int round = 0; round < 10; ++round) {
    u64 first = u64(0xD2511F53u) * c0, second = u64(0xCD9E8D57u) * c2;
    c0 = u32(second >> 32) ^ c1 ^ k0;
    c2 = u32(first >> 32) ^ c3 ^ k1;
    c1 = u32(second);
    c3 = u32(first);
    k0 += 0x9E3779B9u;
    k1 += 0xBB67AE85u;
  }
  return {{c0, c1, c2, c3}};
}

// Strictly inside (0, 1). Both precisions read the same bits, so they agree to rounding.
template <class T> MW_INLINE T to_uniform(u32 bits) {
  T u = T(bits) * T(0x1p-32) + T(0x1p-33);
  return sizeof(T) == 4 ? min(u, T(1 - 0x1p-24)) : u;
}

// Box-Muller: two standard normals, reaching 6.7 standard deviations.
template <class T> MW_INLINE void to_normals(u32 radial, u32 angular, T& first, T& second) {
  T radius = fast_sqrt(max(T(-2) * fast_log(T(radial) * T(0x1p-32) + T(0x1p-33)), T(0)));
  T angle = T(int(angular)) * T(PI * 0x1p-31);
#ifdef __CUDACC__
  if constexpr (sizeof(T) == 4) {
    first = radius * __cosf(angle), second = radius * __sinf(angle);
  } else {
    sincospi(T(int(angular)) * 0x1p-31, &second, &first);
    first *= radius, second *= radius;
  }
#else
  // Not sin(angle): the compiler would merge the two into sincos, which has no vector form.
  first = radius * cos(angle), second = radius * cos(angle - T(PI / 2));
#endif
}

// Streams go up to 2^56. Each index gives four numbers.
struct Random {
  u64 seed;
  Purpose purpose;
  u64 stream;
  u32 iteration;

  MW_INLINE Bits bits(u32 index) const {
    return philox({{index, iteration, u32(stream), u32(stream >> 32) << 8 | u32(purpose)}}, seed);
  }
  template <class T> MW_INLINE void uniforms(u32 index, T (&out)[4]) const {
    Bits drawn = bits(index);
    MW_UNROLL
    for (int i = 0; i < 4; ++i) out[i] = to_uniform<T>(drawn.word[i]);
  }
  template <class T> MW_INLINE void normals(u32 index, T (&out)[4]) const {
    Bits drawn = bits(index);
    to_normals(drawn.word[0], drawn.word[1], out[0], out[1]);
    to_normals(drawn.word[2], drawn.word[3], out[2], out[3]);
  }
};

}  // namespace mw
