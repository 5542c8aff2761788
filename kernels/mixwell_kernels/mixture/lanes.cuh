// The CPU's vectors, and the moves between their lanes that a sweep needs.
// Vectors are built lane by lane, which compilers turn into shuffles on any processor.
#pragma once
#include "runtime/math.cuh"

namespace mixture {

#if defined(MW_VECTOR_BYTES)  // the tests set it, to try every width on one machine
constexpr int VECTOR_BYTES = MW_VECTOR_BYTES;
#elif defined(__AVX512F__)
constexpr int VECTOR_BYTES = 64;
#elif defined(__AVX__)
constexpr int VECTOR_BYTES = 32;
#else
constexpr int VECTOR_BYTES = 16;
#endif
typedef real Vector __attribute__((vector_size(VECTOR_BYTES)));
constexpr int LANES = VECTOR_BYTES / sizeof(real);

template <int COUNT = LANES, int... LANE, class Value> MW_INLINE Vector vector_of(Value value) {
  if constexpr (COUNT == 0) return Vector{value(LANE)...};
  else return vector_of<COUNT - 1, COUNT - 1, LANE...>(value);
}

// One stage of a transposition: the lanes of `left` whose number has the bit STEP change places with
// the lanes of `right` whose number lacks it.
template <int STEP, int COUNT = LANES, int... LANE> MW_INLINE void exchange(Vector& left, Vector& right) {
  if constexpr (COUNT == 0) {
    const Vector lower{(LANE & STEP ? right : left)[LANE & ~STEP]...};
    right = Vector{(LANE & STEP ? right : left)[LANE | STEP]...};
    left = lower;
  } else {
    exchange<STEP, COUNT - 1, COUNT - 1, LANE...>(left, right);
  }
}

template <int COUNT> struct Totals {
  Vector packed[(COUNT + LANES - 1) / LANES];
  MW_INLINE real operator[](int i) const { return reinterpret_cast<const real*>(packed)[i]; }
};

// The sum of each vector's lanes. Folding two vectors into one halves the work at every level.
template <int COUNT, int STEP = 1> MW_INLINE auto totals(const Vector (&vectors)[COUNT]) {
  constexpr int HALF = (COUNT + 1) / 2;
  Totals<HALF * LANES> folded;
  MW_PRAGMA(GCC unroll 8)
  for (int i = 0; i < HALF; ++i) {
    Vector left = vectors[2 * i], right = vectors[mw::min(2 * i + 1, COUNT - 1)];
    exchange<STEP>(left, right);
    folded.packed[i] = left + right;
  }
  if constexpr (2 * STEP == LANES) return folded;
  else return totals<HALF, 2 * STEP>(folded.packed);
}

// This many neighbouring columns are transposed together. They fill 16 bytes, inside which shuffles are cheap.
constexpr int SIDE = 16 / sizeof(real);

// SIDE columns of LANES rows, each into a vector.
MW_INLINE void load_columns(const stored* from, int row_stride, Vector* to, int column_stride) {
  typedef stored Cells __attribute__((vector_size(SIDE * sizeof(stored)), aligned(sizeof(stored))));
  typedef real Piece __attribute__((vector_size(16)));
  Vector square[SIDE] = {};
  MW_PRAGMA(GCC unroll 16)
  for (int row = 0; row < LANES; ++row) {
    const Cells cells = *reinterpret_cast<const Cells*>(from + row * row_stride);
    reinterpret_cast<Piece*>(square + row % SIDE)[row / SIDE] = __builtin_convertvector(cells, Piece);
  }
  exchange<1>(square[0], square[1]);
  if constexpr (SIDE == 4) {
    exchange<1>(square[2], square[3]);
    exchange<2>(square[0], square[2]);
    exchange<2>(square[1], square[3]);
  }
  for (int j = 0; j < SIDE; ++j) to[j * column_stride] = square[j];
}

}  // namespace mixture
