// Matrix products that a team makes together, from operands in memory. Their code does not grow with the order.
#pragma once
#include "runtime/vector.cuh"

// A stack of matrices, by its strides. One of `row` and `column` is 1.
struct Matrices {
  const real* first;
  int matrix, row, column;
  MW_INLINE real operator()(int i, int j) const { return first[i * row + j * column]; }
  MW_INLINE Matrices from(int i, int j) const { return {first + (i * row + j * column), matrix, row, column}; }
  MW_INLINE Matrices number(int m) const { return {first + m * matrix, matrix, row, column}; }
  MW_INLINE Matrices transposed() const { return {first, matrix, column, row}; }
};

// Where an operand is known to be zero. `Zeros` in products.py has the same numbers.
enum Zeros { NOWHERE, ABOVE_DIAGONAL, BELOW_DIAGONAL, MOSTLY };

// Both files define these, for results in row-major order:
//
//   template <int M, int K, int N, int A_ZEROS, int B_ZEROS> void small_product(real* out, Matrices a, Matrices b, int count);
//   template <int A_ZEROS, int B_ZEROS> void large_product(real* out, Matrices a, Matrices b, int count, int m, int k, int n);
//   // `spare` has 4 reals for each member. A is contiguous along its rows if BY_ROWS.
//   template <bool BY_ROWS> void times_vector(real* out, Matrices a, Matrices x, real* spare, int count, int m, int k);
#if MW_GPU
#include "compiler/ops/products_gpu.cuh"
#else
#include "compiler/ops/products_cpu.cuh"
#endif
