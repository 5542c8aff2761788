// One pass over the rows of a likelihood, for all chains. A block takes one slice of the rows.
//
// Nothing is added across blocks here. Each sum goes to a slot of its own, and exchange.cu adds the
// slots up in a fixed order. Rows are sorted by one grouping and cut into runs, so group + run names
// a slot that only one thread writes; a likelihood with more groupings makes a pass for each.
//
// The prelude defines
//   row<STRIDE>(x, y)   x: predictors, shared scalars, effects, columns and settings, STRIDE apart
//                       y: the slopes in the first three kinds, then the value and the violations
//   EACH_PREDICTOR(DO)  DO(number, its matrix's place in a row, its stride there, width, first input)
//   EACH_EFFECT(DO)     DO(number, grouping, first input, its number among those summed in this pass, or -1)
//
// A stage holds STAGE_ROWS rows: each matrix, then the columns, then each grouping's groups.

struct RowsArgs {
  const real* stages;
  const double* settings;
  const real* inputs;  // (inputs, capacity)
  const u8* active;    // (capacity)
  real* slots;         // (slots, capacity)
  i64 capacity;        // chains, rounded up
  i64 rows;
  i64 slice_stages;
  i64 lanes;           // slots for each sum over all rows; the value has twice as many
  i64 value_slot;
  i64 violation_slot;
  i64 dense_slot;      // of the first coefficient; the shared scalars follow the last
  i64 group_slot;
  i64 group_span;      // slots for each effect
};

constexpr int FIRST_EFFECT = PREDICTORS + SHARED, FIRST_COLUMN = FIRST_EFFECT + EFFECTS;
constexpr int FIRST_SETTING = FIRST_COLUMN + COLUMNS, ROW_INPUTS = FIRST_SETTING + SETTINGS;
constexpr int VALUE = FIRST_COLUMN, VIOLATIONS = VALUE + 1, ROW_OUTPUTS = VALUE + 2;
constexpr int STAGE_SIZE = STAGE_ROWS * (FEATURES + COLUMNS + GROUPINGS);

MW_INLINE real column_of(const real* stage, int column, int row) { return stage[(FEATURES + column) * STAGE_ROWS + row]; }
MW_INLINE int group_of(const real* stage, int grouping, int row) {
  return *reinterpret_cast<const int*>(stage + (FEATURES + COLUMNS + grouping) * STAGE_ROWS + row);
}
MW_INLINE i64 dense_slot(const RowsArgs& a, int input, i64 lane) { return a.dense_slot + (input - FIRST_INPUT) * a.lanes + lane; }

// Two slots keep a double's digits.
MW_INLINE void store_value(const RowsArgs& a, i64 lane, i64 chain, double value) {
  real* to = a.slots + (a.value_slot + 2 * lane) * a.capacity + chain;
  const real high = real(value);
  to[0] = high, to[a.capacity] = mw::is_finite(high) ? real(value - double(high)) : real(0);
}

#if MW_GPU
#include "density/batched/rows_gpu.cuh"
#else
#include "density/batched/rows_cpu.cuh"
#endif

MW_KERNEL(rows, RowsArgs, 32 * CHAIN_WARPS * ROW_WARPS * FEATURE_WARPS, RESIDENT) { sweep(a); }
