// A team of CLUSTER blocks, each on a multiprocessor of its own, for chains with very many coordinates.
// It has the interface of mw::Team, and needs compute capability 9.0.
#pragma once
#include "runtime/team.cuh"

struct ClusterTeam {
  static constexpr int size = TEAM, THREADS = TEAM / CLUSTER;
  using Block = mw::Team<THREADS>;
  using Add = Block::Add;
  using Larger = Block::Larger;

  static MW_INLINE int rank() { return int(blockIdx.x % CLUSTER); }
  static MW_INLINE int lane() { return rank() * THREADS + mw::thread_index(); }
  static MW_INLINE void sync() { asm volatile("barrier.cluster.arrive;\n\tbarrier.cluster.wait;" ::: "memory"); }

  // Each block sends its result to all. Every block must have started, so a sync comes first in any kernel.
  template <int = 0, class T, int N, class Combine> static MW_INLINE void reduce(T (&values)[N], Combine combine) {
    __shared__ T results[CLUSTER][N];
    Block::reduce(values, combine);
    if (mw::thread_index() < CLUSTER) {
      T* theirs;
      asm volatile("mapa.u64 %0, %1, %2;" : "=l"(theirs) : "l"(&results[rank()][0]), "r"(mw::thread_index()));
      MW_UNROLL
      for (int i = 0; i < N; ++i) theirs[i] = values[i];
    }
    sync();
    MW_UNROLL
    for (int i = 0; i < N; ++i) {
      values[i] = results[0][i];
      MW_UNROLL
      for (int block = 1; block < CLUSTER; ++block) values[i] = combine(values[i], results[block][i]);
    }
    sync();
  }

  template <class T, int N> static MW_INLINE void sum_each(T (&values)[N]) { reduce(values, Add{}); }
  template <class T> static MW_INLINE T sum(T value) {
    T values[1] = {value};
    reduce(values, Add{});
    return values[0];
  }
};
