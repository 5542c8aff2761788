// A warp takes 8 or 16 chains through tiles of 8 rows. The predictors come out of one tensor-core
// product in just the places where the next one, with the slopes, reads them, so they never leave
// the registers. Each lane has HALVES neighbouring chains and one run of rows, two from each tile.
//
// A block's warps divide chains, rows and, for wide matrices, features. Without BUFFERS, a stage is
// too large for shared memory, and is read where it lies.
#pragma once
#include "runtime/tensor_core.cuh"

constexpr int WARPS = CHAIN_WARPS * ROW_WARPS * FEATURE_WARPS, WARP_CHAINS = 8 * HALVES;
constexpr int STEP_ROWS = 8 * TILES, STEPS = STAGE_ROWS / (STEP_ROWS * ROW_WARPS);
// Tensor cores round towards zero, so their sums move to memory after this many stages.
constexpr int FLUSH_STAGES = (1024 + STEPS * STEP_ROWS - 1) / (STEPS * STEP_ROWS);

struct alignas(HALVES * sizeof(real)) Halves { real of[HALVES]; };

struct ThreadPlace {
  int g, t, feature_warp, row_warp;
  int chain, capacity;
  i64 lane;  // which slot of a sum over all rows is this warp's

  MW_INLINE Halves& at(real* table, i64 entry) const { return *reinterpret_cast<Halves*>(table + chain + entry * capacity); }
  MW_INLINE Halves read(const real* table, int entry) const {
    return *reinterpret_cast<const Halves*>(table + chain + i64(entry) * capacity);
  }
  MW_INLINE void add(real* slots, i64 slot, Halves sums, bool first) const {
    if (!first) {
      const Halves before = at(slots, slot);
      MW_UNROLL
      for (int h = 0; h < HALVES; ++h) sums.of[h] += before.of[h];
    }
    at(slots, slot) = sums;
  }
};

template <class T> MW_INLINE T over_runs(T sum) {
  sum += __shfl_xor_sync(~0u, sum, 1);
  return sum + __shfl_xor_sync(~0u, sum, 2);
}

// Entry 2 * half + row of a tile is that chain's value in the lane's first or second row.
using Tiles = real[TILES][4];

MW_INLINE real entry(const real (&product)[4], int i) { return HALVES == 2 ? product[i] : i < 2 ? product[i] + product[i + 2] : real(0); }

// The matrix has ROW_STRIDE reals in each row. That is 4 more than a multiple of 8, so no read meets a bank twice.
template <int PLACE, int ROW_STRIDE, int WIDTH, int INPUT> struct Product {
  static constexpr int PARTS = (WIDTH + 8 * FEATURE_WARPS - 1) / (8 * FEATURE_WARPS), UNROLLED = PARTS <= 32 ? PARTS : 2;
  Operand<real> coefficients[PARTS][4];
  real sums[PARTS][4];
  int first;  // of this warp's features

  MW_INLINE Product(const RowsArgs& a, const ThreadPlace& thread) : first(FEATURE_WARPS > 1 ? thread.feature_warp * PARTS * 8 : 0) {
    MW_UNROLL_BY(UNROLLED)
    for (int j = 0; j < PARTS; ++j) {
      MW_UNROLL
      for (int side = 0; side < 2; ++side) {
        const int feature = first + 8 * j + 4 * side + thread.t;
        const Halves values = feature < WIDTH ? thread.read(a.inputs, INPUT + feature) : Halves{};
        MW_UNROLL
        for (int h = 0; h < 2; ++h) {
          coefficients[j][2 * side + h] = Operand<real>::rounded(h < HALVES ? values.of[h % HALVES] : real(0));
          sums[j][2 * side + h] = 0;
        }
      }
    }
  }

  MW_INLINE void forward(const real* stage, int row, const ThreadPlace& thread, Tiles& predictors, real* exchange) const {
    const real* x = stage + PLACE * STAGE_ROWS + (row + thread.g) * ROW_STRIDE + first + thread.t;
    Tiles large = {}, small = {};
    MW_UNROLL_BY(UNROLLED)
    for (int j = 0; j < PARTS; ++j) {
      MW_UNROLL
      for (int tile = 0; tile < TILES; ++tile) {
        const real* at = x + 8 * tile * ROW_STRIDE + 8 * j;
        const real left = first + 8 * j < WIDTH ? at[0] : real(0), right = first + 8 * j + 4 < WIDTH ? at[4] : real(0);
        multiply<HALVES == 1>(large[tile], small[tile], coefficients[j], Operand<real>::of(left), Operand<real>::of(right));
      }
    }
    MW_UNROLL
    for (int i = 0; i < 4 * TILES; ++i) predictors[i / 4][i % 4] = entry(large[i / 4], i % 4) + entry(small[i / 4], i % 4);
    if constexpr (FEATURE_WARPS > 1) {
      MW_UNROLL
      for (int i = 0; i < 4 * TILES; ++i) exchange[i * 32 * WARPS + mw::thread_index()] = predictors[i / 4][i % 4];
      __syncthreads();
      MW_UNROLL
      for (int i = 0; i < 4 * TILES; ++i) {
        const real* parts = exchange + i * 32 * WARPS + mw::thread_index() - 32 * thread.feature_warp;
        real sum = parts[0];
        MW_UNROLL
        for (int warp = 1; warp < FEATURE_WARPS; ++warp) sum += parts[32 * warp];
        predictors[i / 4][i % 4] = sum;
      }
      __syncthreads();
    }
  }

  MW_INLINE void backward(const real* stage, int row, const ThreadPlace& thread, const Tiles& slopes) {
    MW_UNROLL
    for (int tile = 0; tile < TILES; ++tile) {
      const real* x = stage + PLACE * STAGE_ROWS + (row + 8 * tile + 2 * thread.t) * ROW_STRIDE + first + thread.g;
      const auto& s = slopes[tile];
      const Operand<real> a[4] = {Operand<real>::of(s[0]), Operand<real>::of(s[2]), Operand<real>::of(s[1]), Operand<real>::of(s[3])};
      MW_UNROLL_BY(UNROLLED)
      for (int j = 0; j < PARTS; ++j) {
        const bool inside = first + 8 * j + 7 < ROW_STRIDE || first + 8 * j + thread.g < ROW_STRIDE;
        const real upper = inside ? x[8 * j] : real(0), lower = inside ? x[ROW_STRIDE + 8 * j] : real(0);
        multiply<HALVES == 1>(sums[j], sums[j], a, Operand<real>::of(upper), Operand<real>::of(lower));
      }
    }
  }

  MW_INLINE void flush(const RowsArgs& a, const ThreadPlace& thread, bool first_flush) {
    MW_UNROLL_BY(UNROLLED)
    for (int j = 0; j < PARTS; ++j) {
      MW_UNROLL
      for (int side = 0; side < 2; ++side) {
        const int feature = first + 8 * j + 2 * thread.t + side;
        Halves values;
        MW_UNROLL
        for (int h = 0; h < HALVES; ++h) values.of[h] = entry(sums[j], 2 * h + side);
        sums[j][side] = sums[j][2 + side] = 0;
        if (feature < WIDTH) thread.add(a.slots, dense_slot(a, INPUT + feature, thread.lane), values, first_flush);
      }
    }
  }
};

// Copies a stage to shared memory in the background.
MW_INLINE void fetch(real* to, const real* from, bool wanted) {
  constexpr int PIECE = 16 / sizeof(real);
  for (int i = PIECE * mw::thread_index(); wanted && i < STAGE_SIZE; i += PIECE * 32 * WARPS) {
#ifdef __CUDACC__
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16;" ::"r"(u32(__cvta_generic_to_shared(to + i))), "l"(from + i) : "memory");
#else
    __builtin_memcpy(to + i, from + i, 16);
#endif
  }
#ifdef __CUDACC__
  asm volatile("cp.async.commit_group;" ::: "memory");
#endif
}

template <int PENDING> MW_INLINE void await_fetches() {
#ifdef __CUDACC__
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
#endif
  __syncthreads();
}

template <int CHAINS> MW_INLINE bool any_active(const u8* flags) {
  u64 any = 0;
  MW_UNROLL
  for (int i = 0; i < CHAINS / 8; ++i) any |= reinterpret_cast<const u64*>(flags)[i];
  return any != 0;
}

#define FOR_ELEMENTS(tile, e) \
  MW_UNROLL for (int tile = 0; tile < TILES; ++tile) MW_UNROLL for (int e = 0; e < 2; ++e)
#define FOR_HALVES(h) MW_UNROLL for (int h = 0; h < HALVES; ++h)

MW_INLINE void sweep(const RowsArgs& a) {
  // Blocks that read the same slice are neighbours, so they find it in the cache.
  const int chain_blocks = int(a.capacity) / (CHAIN_WARPS * WARP_CHAINS), warp = mw::thread_index() / 32;
  const int slice = int(mw::block_index()) / chain_blocks;
  const int block_chain = int(mw::block_index()) % chain_blocks * CHAIN_WARPS * WARP_CHAINS;
  if (!any_active<CHAIN_WARPS * WARP_CHAINS>(a.active + block_chain)) return;
  const int warp_chain = block_chain + warp / (FEATURE_WARPS * ROW_WARPS) * WARP_CHAINS;
  const bool busy = FEATURE_WARPS > 1 || any_active<WARP_CHAINS>(a.active + warp_chain);
  ThreadPlace thread{mw::thread_index() % 32 / 4, mw::thread_index() % 4, warp % FEATURE_WARPS, warp / FEATURE_WARPS % ROW_WARPS};
  thread.chain = warp_chain + thread.g * HALVES, thread.capacity = int(a.capacity), thread.lane = slice * ROW_WARPS + thread.row_warp;
  const bool writes = thread.feature_warp == 0;  // the other warps repeat the rows' own arithmetic

  const int stages = int(a.slice_stages);
  const real* source = a.stages + i64(slice) * stages * STAGE_SIZE;
  real* buffers = mw::shared_memory<real>();
  real* exchange = buffers + BUFFERS * STAGE_SIZE;
  for (int ahead = 0; ahead < BUFFERS - 1; ++ahead)
    fetch(buffers + ahead * STAGE_SIZE, source + ahead * STAGE_SIZE, ahead < stages);

#define DO(p, place, stride, width, input) Product<place, stride, width, input> product##p(a, thread);
  EACH_PREDICTOR(DO)
#undef DO
  Halves shared[SHARED + 1], totals[SHARED + 1] = {}, running[EFFECTS + 1] = {};  // the last total counts violations
  real settings[SETTINGS + 1];
  double values[HALVES] = {};
  MW_UNROLL
  for (int k = 0; k < SHARED; ++k) shared[k] = thread.read(a.inputs, SHARED_INPUT + k);
  MW_UNROLL
  for (int k = 0; k < SETTINGS; ++k) settings[k] = real(a.settings[k]);
  const i64 run = 4 * thread.lane + thread.t, run_rows = stages * (STAGE_ROWS / (4 * ROW_WARPS));
  int left = int(mw::max(mw::min(a.rows - run * run_rows, run_rows), 0ll));  // the rest of the run is padding
  int group = GROUPINGS ? group_of(source, SORTED_BY, thread.row_warp * STEP_ROWS + 2 * thread.t) : 0;
  auto store_group = [&] {
#define DO(k, grouping, input, summed) \
  if (summed >= 0 && writes) thread.at(a.slots, a.group_slot + summed * a.group_span + run + group) = running[k];
    EACH_EFFECT(DO)
#undef DO
  };

  MW_UNROLL_BY(1)
  for (int number = 0; number < stages; ++number) {
    const real* stage = source + i64(number) * STAGE_SIZE;
    if constexpr (BUFFERS > 0) {
      constexpr int COUNT = BUFFERS > 0 ? BUFFERS : 2;
      await_fetches<COUNT - 2>();
      fetch(buffers + (number + COUNT - 1) % COUNT * STAGE_SIZE, stage + (COUNT - 1) * STAGE_SIZE, number + COUNT - 1 < stages);
      stage = buffers + number % COUNT * STAGE_SIZE;
    }
    if (!busy) continue;

    MW_UNROLL_BY(1)
    for (int step = 0; step < STEPS; ++step, left -= 2 * TILES) {
      const int first = (step * ROW_WARPS + thread.row_warp) * STEP_ROWS, own = first + 2 * thread.t;
      Halves effects[TILES][2][EFFECTS + 1];
#define DO(k, grouping, input, summed) \
  FOR_ELEMENTS(tile, e) effects[tile][e][k] = thread.read(a.inputs, input + group_of(stage, grouping, own + 8 * tile + e));
      EACH_EFFECT(DO)
#undef DO
      Tiles predictors[PREDICTORS + 1] = {};
#define DO(p, ...) product##p.forward(stage, first, thread, predictors[p], exchange);
      EACH_PREDICTOR(DO)
#undef DO

      real value[HALVES] = {};
      FOR_ELEMENTS(tile, e) {
        const bool exists = 2 * tile + e < left;
        if constexpr (GROUPINGS > 0) {
          const int next = group_of(stage, SORTED_BY, own + 8 * tile + e);
          if (next != group) store_group();
          MW_UNROLL
          for (int k = 0; k < EFFECTS; ++k) FOR_HALVES(h) running[k].of[h] = next != group ? real(0) : running[k].of[h];
          group = next;
        }
        FOR_HALVES(h) {
          real x[ROW_INPUTS + 1], y[ROW_OUTPUTS];
          MW_UNROLL
          for (int k = 0; k < ROW_INPUTS; ++k)
            x[k] = k < PREDICTORS      ? predictors[k][tile][2 * h + e]
                   : k < FIRST_EFFECT  ? shared[k - PREDICTORS].of[h]
                   : k < FIRST_COLUMN  ? effects[tile][e][k - FIRST_EFFECT].of[h]
                   : k < FIRST_SETTING ? column_of(stage, k - FIRST_COLUMN, own + 8 * tile + e)
                                       : settings[k - FIRST_SETTING];
          row<1>(x, y);
          MW_UNROLL
          for (int k = 0; k < ROW_OUTPUTS; ++k) {
            const real term = exists ? y[k] : real(0);
            if (k < PREDICTORS) predictors[k][tile][2 * h + e] = term;
            else if (k < FIRST_EFFECT) totals[k - PREDICTORS].of[h] += term;
            else if (k < VALUE) running[k - FIRST_EFFECT].of[h] += term;
            else if (k == VALUE) value[h] += term;
            else if (CAN_VIOLATE) totals[SHARED].of[h] += term;
          }
        }
      }
      if constexpr (LEADS) {
        FOR_HALVES(h) values[h] += value[h];
#define DO(p, ...) product##p.backward(stage, first, thread, predictors[p]);
        EACH_PREDICTOR(DO)
#undef DO
      }
    }

    if (LEADS && (number % FLUSH_STAGES == FLUSH_STAGES - 1 || number == stages - 1)) {
#define DO(p, ...) product##p.flush(a, thread, number < FLUSH_STAGES);
      EACH_PREDICTOR(DO)
#undef DO
      MW_UNROLL
      for (int k = 0; k < SHARED + CAN_VIOLATE; ++k) {
        FOR_HALVES(h) totals[k].of[h] = over_runs(totals[k].of[h]);
        const i64 slot = k < SHARED ? dense_slot(a, SHARED_INPUT + k, thread.lane) : a.violation_slot + thread.lane;
        if (writes && thread.t == 0) thread.add(a.slots, slot, totals[k], number < FLUSH_STAGES);
        totals[k] = {};
      }
    }
  }

  if (!busy) return;
  store_group();
  if constexpr (LEADS) {
    FOR_HALVES(h) {
      const double value = over_runs(values[h]);
      if (writes && thread.t == 0) store_value(a, thread.lane, thread.chain + h, value);
    }
  }
}
