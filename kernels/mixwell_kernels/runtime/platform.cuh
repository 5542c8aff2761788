// What one source needs to build as CUDA and as C++. Every program includes this first.
//
//   struct ScaleArgs { real* x; i64 n; double factor; };
//   MW_KERNEL(scale, ScaleArgs, 256) { ... a.x ... }
//
// The last arguments of MW_KERNEL are CUDA's launch bounds. On the CPU a block is one thread.
#pragma once

using u8 = unsigned char;
using u32 = unsigned int;
using i64 = long long;
using u64 = unsigned long long;

// Declares the numbers that the loader fills in; see loaded.py.
#define MW_LOADED(NUMBERS, SIZES)                                                           \
  struct LoadedValues { double doubles[NUMBERS]; float floats[NUMBERS]; int sizes[SIZES]; }; \
  MW_LOADED_STORAGE(12 * NUMBERS + 4 * SIZES + 8)                                            \
  template <class T> MW_INLINE T number(int k) { return sizeof(T) == 4 ? T(mw_loaded.floats[k]) : T(mw_loaded.doubles[k]); }

#ifdef __CUDACC__

#define MW_GPU 1
#define MW_INLINE __device__ __forceinline__
#define MW_NOINLINE __device__ __noinline__
#define MW_UNROLL _Pragma("unroll")
#define MW_PRAGMA(...) _Pragma(#__VA_ARGS__)
#define MW_UNROLL_BY(n) MW_PRAGMA(unroll(n))
#define MW_SIMD(...)
#define MW_LOADED_STORAGE(bytes) extern "C" { __constant__ LoadedValues mw_loaded; }
#define MW_KERNEL(name, Args, ...) \
  extern "C" __global__ void __launch_bounds__(__VA_ARGS__) name(const __grid_constant__ Args a)

namespace mw {
MW_INLINE int thread_index() { return threadIdx.x; }
MW_INLINE int block_threads() { return blockDim.x; }
MW_INLINE i64 block_index() { return blockIdx.x; }
MW_INLINE i64 block_count() { return gridDim.x; }
template <class T> MW_INLINE T* shared_memory() {
  extern __shared__ __align__(128) u8 dynamic_bytes[];
  return reinterpret_cast<T*>(dynamic_bytes);
}
}  // namespace mw

#else

#define MW_INLINE inline __attribute__((always_inline))
#define MW_NOINLINE inline __attribute__((noinline))
#define MW_UNROLL
#define MW_PRAGMA(...) _Pragma(#__VA_ARGS__)
#define MW_UNROLL_BY(n)
// Defined where the compiler cannot see it, so that it is taken for a constant whose value is not known.
#define MW_LOADED_STORAGE(bytes)                                                                       \
  asm(".pushsection .bss\n.balign 8\n.globl mw_loaded\nmw_loaded:\n.zero " #bytes "\n.popsection"); \
  extern "C" const LoadedValues mw_loaded;
#define MW_KERNEL(name, Args, ...)                                                         \
  static void name##_block(const Args& a);                                                 \
  extern "C" __attribute__((visibility("default"))) void name(const Args* a, mw::Launch* launch) { \
    mw::run_blocks(*launch, [a] { name##_block(*a); });                                    \
  }                                                                                        \
  static void name##_block(const Args& a)

namespace mw {
struct Launch { i64 next, blocks, threads, shared; };
struct Block { i64 index, count; void* shared; };
static thread_local Block block;

MW_INLINE i64 block_index() { return block.index; }
MW_INLINE i64 block_count() { return block.count; }
template <class T> MW_INLINE T* shared_memory() { return static_cast<T*>(block.shared); }

// A build that defines MW_GPU itself supplies CUDA's threads, as the tests' emulator does.
#ifndef MW_GPU
#define MW_GPU 0
#define MW_SIMD(...) MW_PRAGMA(omp simd __VA_ARGS__)
MW_INLINE int thread_index() { return 0; }
MW_INLINE int block_threads() { return 1; }
template <class Body> void run_block(const Launch&, Body body) { body(); }
#endif

template <class Body> void run_blocks(Launch& launch, Body body) {
  // A fixed alignment keeps vectorised sums in one order from run to run.
  void* memory = __builtin_malloc(launch.shared + 128);
  block = {0, launch.blocks, reinterpret_cast<void*>((reinterpret_cast<u64>(memory) + 127) & ~127ull)};
  while ((block.index = __atomic_fetch_add(&launch.next, 1, __ATOMIC_RELAXED)) < launch.blocks)
    run_block(launch, body);
  __builtin_free(memory);
}
}  // namespace mw

#endif
