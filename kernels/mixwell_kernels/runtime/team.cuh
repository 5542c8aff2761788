// A team is the group of threads that works on one item (a chain, a row): one thread, part of a
// warp, a warp, or a whole block. On the CPU it is always one thread.
//
// Every member must make the same calls in the same order. Reductions have a fixed order, and
// give every member the same bits, so that branches on their results never split a team.
#pragma once
#include "runtime/math.cuh"

namespace mw {

// CONVERGED promises that all teams of a warp make the same calls too, which makes shuffles cheaper.
template <int SIZE, bool CONVERGED = false> struct Team {
  static_assert(SIZE > 0 && (SIZE & (SIZE - 1)) == 0, "a team's size is a power of two");
  static_assert(MW_GPU || SIZE == 1, "a CPU team is one thread");
  static constexpr int size = SIZE;

  // A team larger than a warp must be the whole block.
  static MW_INLINE int lane() { return thread_index() % SIZE; }
  static MW_INLINE int index_in_block() { return thread_index() / SIZE; }
  static MW_INLINE i64 index() { return block_index() * (block_threads() / SIZE) + index_in_block(); }
  static MW_INLINE i64 count() { return block_count() * (block_threads() / SIZE); }

  // Makes the members' writes to shared and global memory visible to each other.
  static MW_INLINE void sync() {
#if MW_GPU
    if constexpr (SIZE > 32) __syncthreads();
    else if constexpr (SIZE > 1) __syncwarp(mask());
#endif
  }

  // Reduces N values at once, in place: their shuffles overlap, and a block meets only two or three times.
  // Only the first WARPS warps need have values.
  template <int WARPS = SIZE / 32, class T, int N, class Combine> static MW_INLINE void reduce(T (&values)[N], Combine combine) {
#if MW_GPU
    if (WARPS == SIZE / 32 || lane() < 32 * WARPS) {
      MW_UNROLL
      for (int distance = (SIZE < 32 ? SIZE : 32) / 2; distance > 0; distance /= 2) {
        MW_UNROLL
        for (int i = 0; i < N; ++i) values[i] = combine(values[i], __shfl_xor_sync(mask(), values[i], distance));
      }
    }
    if constexpr (SIZE > 32) {
      __shared__ T partial[WARPS][N];
      if (lane() % 32 == 0 && lane() < 32 * WARPS) {
        MW_UNROLL
        for (int i = 0; i < N; ++i) partial[lane() / 32][i] = values[i];
      }
      __syncthreads();
      if constexpr (N > 8) {  // each is added up by one member, in the same order
        for (int i = lane(); i < N; i += SIZE)
          for (int warp = 1; warp < WARPS; ++warp) partial[0][i] = combine(partial[0][i], partial[warp][i]);
        __syncthreads();
      }
      MW_UNROLL
      for (int i = 0; i < N; ++i) {
        values[i] = partial[0][i];
        MW_UNROLL
        for (int warp = 1; N <= 8 && warp < WARPS; ++warp) values[i] = combine(values[i], partial[warp][i]);
      }
      __syncthreads();
    }
#endif
  }

  struct Add {
    template <class T> MW_INLINE T operator()(T x, T y) const {
#ifdef __CUDACC__
      // A plain + could fuse with the product that made x, and then members would round differently.
      if constexpr (T(0.5) != T(0) && sizeof(T) == 4) return __fadd_rn(x, y);
      else if constexpr (T(0.5) != T(0)) return __dadd_rn(x, y);
      else
#endif
      return x + y;
    }
  };
  struct Larger {
    // NaN wins, whichever side it is on.
    template <class T> MW_INLINE T operator()(T x, T y) const { return x > y || x != x ? x : y; }
  };

  template <class T, int N> static MW_INLINE void sum_each(T (&values)[N]) { reduce(values, Add{}); }
  template <class T> static MW_INLINE T sum(T value) {
    T values[1] = {value};
    reduce(values, Add{});
    return values[0];
  }
  template <class T> static MW_INLINE T maximum(T value) {
    T values[1] = {value};
    reduce(values, Larger{});
    return values[0];
  }

 private:
  static MW_INLINE u32 mask() {
    if constexpr (SIZE >= 32 || CONVERGED) return 0xffffffffu;
    else return ((1u << SIZE) - 1) << (thread_index() % 32 / SIZE * SIZE);
  }
};

}  // namespace mw
