// A thread takes every chain through one stage while the cache holds it. A slice is one run of rows,
// and a stage holds each feature as a column.
#pragma once

template <int WIDTH> MW_INLINE void predict(const real* __restrict__ matrix, const real* coefficients, i64 stride, real* __restrict__ to) {
  constexpr int HELD = 256 / sizeof(real);  // in registers
  for (int first = 0; first < STAGE_ROWS; first += HELD) {
    real sums[HELD] = {};
    for (int j = 0; j < WIDTH; ++j) {
      const real coefficient = coefficients[j * stride];
      MW_SIMD()
      for (int r = 0; r < HELD; ++r) sums[r] += coefficient * matrix[j * STAGE_ROWS + first + r];
    }
    for (int r = 0; r < HELD; ++r) to[first + r] = sums[r];
  }
}

MW_INLINE real dot(const real* x, const real* y) {
  constexpr int QUARTER = STAGE_ROWS / 4;
  real s0 = 0, s1 = 0, s2 = 0, s3 = 0;
  MW_SIMD(reduction(+ : s0, s1, s2, s3))
  for (int r = 0; r < QUARTER; ++r) {
    s0 += x[r] * y[r], s1 += x[QUARTER + r] * y[QUARTER + r];
    s2 += x[2 * QUARTER + r] * y[2 * QUARTER + r], s3 += x[3 * QUARTER + r] * y[3 * QUARTER + r];
  }
  return (s0 + s1) + (s2 + s3);
}

MW_INLINE double total(const real* terms) {
  double sum = 0;
  MW_SIMD(reduction(+ : sum))
  for (int r = 0; r < STAGE_ROWS; ++r) sum += terms[r];
  return sum;
}

MW_NOINLINE void each_row(const real* __restrict__ x, real* __restrict__ y) {
  for (int r = 0; r < STAGE_ROWS; ++r) row<STAGE_ROWS>(x + r, y + r);
}

// Adds a stage's slopes to their groups' slots. `open` is the group whose slot has a sum already.
MW_INLINE void add_groups(const real* stage, const real* slopes, int open, real* slots, i64 stride) {
  real sum = open < 0 ? real(0) : slots[open * stride];
  for (int r = 0; r < STAGE_ROWS; ++r) {
    const int group = group_of(stage, SORTED_BY, r);
    if (group != open) {
      if (open >= 0) slots[open * stride] = sum;
      open = group, sum = 0;
    }
    sum += slopes[r];
  }
  slots[open * stride] = sum;
}

MW_INLINE void sweep(const RowsArgs& a) {
  constexpr int DENSE = SHARED_INPUT + SHARED - FIRST_INPUT;
  const i64 slice = mw::block_index(), stride = a.capacity;
  auto* x = reinterpret_cast<real(*)[STAGE_ROWS]>(mw::shared_memory<real>());
  auto* y = x + ROW_INPUTS;
  auto* all_sums = reinterpret_cast<double(*)[DENSE + 2]>(y + ROW_OUTPUTS);  // then the value and the violations
  __builtin_memset(all_sums, 0, stride * sizeof(*all_sums));
  for (int k = 0; k < SETTINGS; ++k)
    for (real& setting : x[FIRST_SETTING + k]) setting = real(a.settings[k]);

  for (i64 number = 0; number < a.slice_stages; ++number) {
    const real* stage = a.stages + (slice * a.slice_stages + number) * STAGE_SIZE;
    const i64 left = mw::max(a.rows - (slice * a.slice_stages + number) * STAGE_ROWS, 0ll);
    const int open = GROUPINGS && number ? group_of(stage - STAGE_SIZE, SORTED_BY, STAGE_ROWS - 1) : -1;
    __builtin_memcpy(x + FIRST_COLUMN, stage + FEATURES * STAGE_ROWS, COLUMNS * sizeof(*x));
    for (i64 chain = 0; chain < a.capacity; ++chain) {
      if (!a.active[chain]) continue;
      const real* inputs = a.inputs + chain;
      double* sums = all_sums[chain];
#define DO(p, place, row_stride, width, input) predict<width>(stage + place * STAGE_ROWS, inputs + input * stride, stride, x[p]);
      EACH_PREDICTOR(DO)
#undef DO
      for (int k = 0; k < SHARED; ++k) {
        const real scalar = inputs[(SHARED_INPUT + k) * stride];
        for (real& copy : x[PREDICTORS + k]) copy = scalar;
      }
#define DO(k, grouping, input, summed) \
  for (int r = 0; r < STAGE_ROWS; ++r) x[FIRST_EFFECT + k][r] = inputs[(input + group_of(stage, grouping, r)) * stride];
      EACH_EFFECT(DO)
#undef DO
      each_row(*x, *y);
      for (i64 r = left; r < STAGE_ROWS; ++r)
        for (int k = 0; k < ROW_OUTPUTS; ++k) y[k][r] = 0;
#define DO(k, grouping, input, summed) \
  if (summed >= 0) add_groups(stage, y[FIRST_EFFECT + k], open, a.slots + (a.group_slot + summed * a.group_span + slice) * stride + chain, stride);
      EACH_EFFECT(DO)
#undef DO
      if (!LEADS) continue;
#define DO(p, place, row_stride, width, input) \
  for (int j = 0; j < width; ++j) sums[input - FIRST_INPUT + j] += dot(stage + (place + j) * STAGE_ROWS, y[p]);
      EACH_PREDICTOR(DO)
#undef DO
      for (int k = 0; k < SHARED; ++k) sums[SHARED_INPUT - FIRST_INPUT + k] += total(y[PREDICTORS + k]);
      sums[DENSE] += total(y[VALUE]);
      if (CAN_VIOLATE) sums[DENSE + 1] += total(y[VIOLATIONS]);
    }
  }

  for (i64 chain = 0; LEADS && chain < a.capacity; ++chain) {
    for (int k = 0; k < DENSE; ++k) a.slots[dense_slot(a, FIRST_INPUT + k, slice) * stride + chain] = real(all_sums[chain][k]);
    store_value(a, slice, chain, all_sums[chain][DENSE]);
    if (CAN_VIOLATE) a.slots[(a.violation_slot + slice) * stride + chain] = real(all_sums[chain][DENSE + 1]);
  }
}
