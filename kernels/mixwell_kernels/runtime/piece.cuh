// A piece is a run of N neighbouring values of a row, held in registers: one 16-byte access on
// the GPU (N = 4), one vectorised loop on the CPU.
#pragma once
#include "runtime/team.cuh"

// Stands before a loop over a piece. The arguments are OpenMP clauses for the CPU.
#define MW_EACH(...) MW_UNROLL MW_SIMD(__VA_ARGS__)

namespace mw {

template <class T, int N> struct alignas(16) Piece {
  T value[N];
  MW_INLINE T& operator[](int i) { return value[i]; }
  MW_INLINE const T& operator[](int i) const { return value[i]; }
};

// Values past the row's end read as zero. ALIGNED promises that the row starts on a 16-byte
// boundary and that its length is a multiple of N.
template <int N, bool ALIGNED, class T>
MW_INLINE Piece<T, N> load_piece(const T* row, int first, int length) {
  Piece<T, N> piece = {};
  if constexpr (ALIGNED) {
    if (first < length) piece = *reinterpret_cast<const Piece<T, N>*>(row + first);
  } else if (!MW_GPU && first + N <= length) {
    for (int i = 0; i < N; ++i) piece[i] = row[first + i];
  } else {
    MW_UNROLL
    for (int i = 0; i < N; ++i)
      if (first + i < length) piece[i] = row[first + i];
  }
  return piece;
}

template <bool ALIGNED, class T, int N>
MW_INLINE void store_piece(T* row, int first, int length, const Piece<T, N>& piece) {
  if constexpr (ALIGNED) {
    if (first < length) *reinterpret_cast<Piece<T, N>*>(row + first) = piece;
  } else if (!MW_GPU && first + N <= length) {
    for (int i = 0; i < N; ++i) row[first + i] = piece[i];
  } else {
    MW_UNROLL
    for (int i = 0; i < N; ++i)
      if (first + i < length) row[first + i] = piece[i];
  }
}

// Team::sum_each for kernels in which all the teams of a warp take the same branches, so that
// one shuffle serves them all.
template <int SIZE, class T, int N> MW_INLINE void sum_in_step(T (&values)[N]) {
  if constexpr (SIZE > 32) Team<SIZE>::sum_each(values);
#if MW_GPU
  else {
    typename Team<SIZE>::Add add;
    MW_UNROLL
    for (int distance = SIZE / 2; distance > 0; distance /= 2) {
      MW_UNROLL
      for (int i = 0; i < N; ++i) values[i] = add(values[i], __shfl_xor_sync(~0u, values[i], distance));
    }
  }
#endif
}

// A running log-sum-exp with one exponential a term. Terms of minus infinity are fine; NaN sticks.
template <class T> MW_INLINE T lowest() { return sizeof(T) == 4 ? T(-3.4e38) : T(-1.7e308); }
template <class T> MW_INLINE void add_log_term(T term, T& peak, T& total) {
  T ratio = fast_exp(-abs(term - peak));
  total = term > peak ? total * ratio + 1 : total + ratio;
  peak = term > peak ? term : peak;
}

}  // namespace mw
