// Enough of CUDA to run warp and block code on a CPU. Each thread of a block is a fibre that runs
// until it meets a barrier, so a missing barrier reads stale memory every time.
#pragma once
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#define MW_GPU 1
#define MW_SIMD(...)
#define __device__
#define __forceinline__ inline
#define __shared__ static thread_local
#define __align__(n) __attribute__((aligned(n)))

// Saves the callee-saved registers and the stack pointer in *from, and resumes `to`.
extern "C" void switch_fibre(void** from, void* to);
asm(".text\n.hidden switch_fibre\n.globl switch_fibre\nswitch_fibre:\n"
    "push %rbp\npush %rbx\npush %r12\npush %r13\npush %r14\npush %r15\n"
    "mov %rsp, (%rdi)\nmov %rsi, %rsp\n"
    "pop %r15\npop %r14\npop %r13\npop %r12\npop %rbx\npop %rbp\nret\n");

namespace emulator {
constexpr long STACK_BYTES = 1 << 20;
struct Barrier { int arrived; unsigned generation; };
struct State {
  int thread, threads, running;
  bool progressed, done[1024];
  void *scheduler, *fibres[1024], *closure;
  void (*body)(void*);
  Barrier block, groups[1024][6];  // a warp's groups, by first lane and log2 of their size
  unsigned long long exchange[1024];
};
static thread_local State state;

inline void wait(Barrier& barrier, const int& expected) {
  unsigned generation = barrier.generation;
  ++barrier.arrived;
  state.progressed = true;
  while (barrier.generation == generation) {
    if (barrier.arrived >= expected) barrier = {0, generation + 1}, state.progressed = true;
    else switch_fibre(&state.fibres[state.thread], state.scheduler);
  }
}

inline void start() {
  state.body(state.closure);
  state.done[state.thread] = state.progressed = true;
  --state.running;
  switch_fibre(&state.fibres[state.thread], state.scheduler);
}

inline void run(int threads, void (*body)(void*), void* closure) {
  char* stacks = static_cast<char*>(malloc(threads * STACK_BYTES));
  state.threads = state.running = threads, state.body = body, state.closure = closure;
  for (int t = 0; t < threads; ++t) {
    void** top = reinterpret_cast<void**>(stacks + (t + 1) * STACK_BYTES);
    top[-2] = reinterpret_cast<void*>(start);
    state.fibres[t] = top - 8, state.done[t] = false;
  }
  while (state.running) {
    state.progressed = false;
    for (state.thread = 0; state.thread < threads; ++state.thread)
      if (!state.done[state.thread]) switch_fibre(&state.scheduler, state.fibres[state.thread]);
    if (!state.progressed) fputs("emulated kernel: threads wait at different barriers\n", stderr), abort();
  }
  free(stacks);
}
}  // namespace emulator

inline void __syncthreads() { emulator::wait(emulator::state.block, emulator::state.running); }
inline void __threadfence() { __atomic_thread_fence(__ATOMIC_SEQ_CST); }
inline void __syncwarp(unsigned mask = ~0u) {
  int first = emulator::state.thread / 32 * 32 + __builtin_ctz(mask), count = __builtin_popcount(mask);
  emulator::wait(emulator::state.groups[first][__builtin_ctz(count)], count);
}

template <class T> T __shfl_sync(unsigned mask, T value, int source, int width = 32) {
  auto& s = emulator::state;
  memcpy(&s.exchange[s.thread], &value, sizeof(T));
  __syncwarp(mask);
  memcpy(&value, &s.exchange[s.thread / width * width + (source & (width - 1))], sizeof(T));
  __syncwarp(mask);
  return value;
}
template <class T> T __shfl_xor_sync(unsigned mask, T value, int distance) {
  return __shfl_sync(mask, value, emulator::state.thread ^ distance);
}
template <class T> T __shfl_up_sync(unsigned mask, T value, int distance, int width = 32) {
  int lane = emulator::state.thread % width;
  return __shfl_sync(mask, value, lane >= distance ? lane - distance : lane, width);
}
template <class T> T atomicAdd(T* address, T value) {
  return __atomic_fetch_add(address, value, __ATOMIC_SEQ_CST);
}

namespace mw {
inline int thread_index() { return emulator::state.thread; }
inline int block_threads() { return emulator::state.threads; }
template <class T> inline T* shared_memory();
template <class Launch, class Body> void run_block(const Launch& launch, Body body) {
  memset(shared_memory<char>(), 0xff, launch.shared);  // NaN, so that reading before writing shows
  emulator::run(launch.threads, [](void* closure) { (*static_cast<Body*>(closure))(); }, &body);
}
}  // namespace mw
