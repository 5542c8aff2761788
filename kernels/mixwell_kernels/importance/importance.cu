// Self-normalised importance sampling in one pass. `accumulate` leaves one record a block, and
// `finish` merges the records in a fixed order. `weigh` writes out each sample's log weight instead.
//
// Constants: real (the terms' type), stored (the samples' type), DIM, PADDED, TARGET_DENSE,
// PROPOSAL_DENSE, DRAWN (make the samples here), THREADS, and for the GPU, TEAM and ROWS.
#include "importance/table.cuh"

// A record is doubles: a log weight to which the rest is scaled, the sum of the weights, the sum
// of their squares, and the weighted sum of x - centre.
constexpr int PEAK = 0, WEIGHTS = 1, SQUARES = 2, MOMENTS = 3, RECORD = MOMENTS + DIM;

struct AccumulateArgs {
  const stored* samples;  // (end, DIM); null if DRAWN
  const real* target;
  const real* proposal;
  const double* cumulative_weights;  // the proposal's
  const real* centre;                // (PADDED,)
  double* records;                   // of `accumulate`
  double* log_weights;               // of `weigh`, (end - begin,)
  real* offsets;                     // of `weigh` if DRAWN: the draws less the centre, (end - begin, DIM)
  i64 target_count;
  i64 proposal_count;
  i64 begin;                         // a launch that does not begin at row 0 adds to the records
  i64 end;
  u64 seed;
};

// What rescales an entry of a record from one peak to a higher one.
MW_INLINE double rescaling(int entry, double ratio) { return entry == SQUARES ? ratio * ratio : ratio; }

#if MW_GPU
#include "importance/accumulate_gpu.cuh"
#else
#include "importance/accumulate_cpu.cuh"
#endif

MW_KERNEL(accumulate, AccumulateArgs, THREADS) {
  accumulate_block(a, a.records + mw::block_index() * RECORD);
}

MW_KERNEL(weigh, AccumulateArgs, THREADS) { write_weights(a); }

struct FinishArgs {
  const double* records;
  const real* centre;
  double* mean;
  u64 mailbox;  // takes the effective sample size, and the log of the sum of the weights
  i64 count;
};

// One block a coordinate.
MW_KERNEL(finish, FinishArgs, THREADS) {
  using Block = mw::Team<THREADS>;
  const int column = int(mw::block_index());
  double peak = mw::lowest<double>();
  for (int i = Block::lane(); i < a.count; i += THREADS) peak = mw::max(peak, a.records[i * RECORD + PEAK]);
  peak = Block::maximum(peak);
  double sums[3] = {};
  for (int i = Block::lane(); i < a.count; i += THREADS) {
    const double* record = a.records + i * RECORD;
    double ratio = mw::exp(record[PEAK] - peak);
    sums[0] += ratio * record[WEIGHTS];
    sums[1] += ratio * ratio * record[SQUARES];
    sums[2] += ratio * record[MOMENTS + column];
  }
  Block::sum_each(sums);
  if (Block::lane() != 0) return;
  a.mean[column] = a.centre[column] + sums[2] / sums[0];
  if (column != 0) return;
  double* summary = reinterpret_cast<double*>(a.mailbox);
  summary[0] = sums[0] * sums[0] / sums[1];
  summary[1] = peak + mw::log(sums[0]);
}
