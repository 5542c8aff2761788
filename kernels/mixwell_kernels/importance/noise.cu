// Standard normals, and the component of each row: the numbers from which importance.cu makes its draws.
#include "importance/proposal_random.cuh"

struct NoiseArgs {
  const double* cumulative_weights;
  double* noise;    // (rows, dim)
  i64* components;  // (rows,)
  i64 count;        // of components
  i64 first;        // the number of the first row
  i64 rows;
  i64 dim;
  i64 block_quads;
  u64 seed;
};

MW_KERNEL(noise, NoiseArgs, 128) {
  const i64 quads = (a.dim + 3) / 4, begin = mw::block_index() * a.block_quads;
  const i64 end = mw::min(begin + a.block_quads, a.rows * quads);
  for (i64 item = begin + mw::thread_index(); item < end; item += mw::block_threads()) {
    const i64 row = item / quads;
    const int column = 4 * int(item - row * quads);
    const ProposalRandom random{a.seed, a.first + row};
    if (column == 0) a.components[row] = random.component(a.cumulative_weights, int(a.count));
    const mw::Bits bits = random.noise_bits(column / 4);
    double* out = a.noise + row * a.dim;
    MW_UNROLL
    for (int i = 0; i < 4; i += 2) {
      if (column + i >= a.dim) break;
      double second;
      mw::to_normals(bits.word[i], bits.word[i + 1], out[column + i], second);
      if (column + i + 1 < a.dim) out[column + i + 1] = second;
    }
  }
}
