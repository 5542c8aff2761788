// Factors and inverses of large matrices, one matrix after another: LAPACK on the CPU, and on the GPU
// blocks of 32 columns, whose updates are products. The order is not part of the code.
//
// Both files define these. Triangles are lower ones in column-major order, with zeros above the diagonal.
//
//   // In place. As `cholesky` in matrices.cuh. `spare` has 2 * 32 * 33 reals.
//   void blocked_cholesky(real* matrices, real* spare, int count, int n);
//   // Reads only the lower triangle of `a`.
//   void invert_triangles(real* out, Matrices a, int count, int n);
//   // W' W, the inverse of L L', from the inverse W of L.
//   void square_triangles(real* out, const real* w, int count, int n);
//   // In place, with the notes of `invert` in matrices.cuh. `spare` has 32 * n reals.
//   void blocked_invert(real* matrices, real* notes, real* spare, int count, int n);
#pragma once
#include "compiler/ops/products.cuh"

#if MW_GPU
#include "compiler/ops/blocked_gpu.cuh"
#else
#include "compiler/ops/blocked_cpu.cuh"
#endif
