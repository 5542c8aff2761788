// Draws from a mixture. A thread makes whole rows, each from its own stream.
#include "runtime/loops.cuh"
#include "runtime/philox.cuh"

struct DrawArgs {
  const double* cumulative;  // of the weights, ending at exactly 1
  const double* means;
  const double* scales;      // deviations if diagonal, else lower Cholesky factors
  double* draws;
  i64* labels;
  i64 rows;
  i64 block_rows;
  i64 components;
  i64 dim;
  i64 diagonal;
  u64 seed;
};

MW_KERNEL(draw, DrawArgs, 128) {
  const int dim = int(a.dim);
  const i64 first = mw::block_index() * a.block_rows, end = mw::min(first + a.block_rows, a.rows);
  for (i64 row = first + mw::thread_index(); row < end; row += mw::block_threads()) {
    const mw::Random choice{a.seed, mw::Purpose::mixture_draw, u64(row), 0};
    const mw::Random noise{a.seed, mw::Purpose::mixture_draw, u64(row), 1};
    const double uniform = mw::to_uniform<double>(choice.bits(0).word[0]);
    i64 k = 0;
    while (k + 1 < a.components && a.cumulative[k] <= uniform) ++k;
    a.labels[row] = k;

    double* out = a.draws + row * dim;
    for (int j = 0; j < dim; j += 4) {
      double normals[4];
      noise.normals(j / 4, normals);
      FOR_UNROLLED(i, 4)
        if (j + i < dim) out[j + i] = normals[i];
    }
    // From the last column back, so that the noise is still there when it is needed.
    for (int i = dim - 1; i >= 0; --i) {
      double sum = a.diagonal ? a.scales[k * dim + i] * out[i] : 0.0;
      if (!a.diagonal)
        for (int j = 0; j <= i; ++j) sum += a.scales[(k * dim + i) * dim + j] * out[j];
      out[i] = a.means[k * dim + i] + sum;
    }
  }
}
