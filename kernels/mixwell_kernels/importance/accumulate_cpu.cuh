// The CPU's pass. A tile of ROWS samples is held by columns, and the loops over it are vectorised.
#pragma once

#define FOR_EACH_SAMPLE(...) MW_SIMD(__VA_ARGS__) for (int r = 0; r < ROWS; ++r)

// A drawn point stays the sum of its component's mean and a step, and is never rounded to one value.
struct Tile {
  real base[PADDED][ROWS], step[PADDED][ROWS], scratch[PADDED][ROWS];

  MW_INLINE real minus(int r, int column, real origin) const {
    return DRAWN ? base[column][r] - origin + step[column][r] : base[column][r] - origin;
  }

  // Places past the last row repeat it.
  void read(const stored* samples, int count) {
    for (int r = 0; r < ROWS; ++r) {
      const stored* row = samples + mw::min(r, count - 1) * DIM;
      for (int column = 0; column < DIM; ++column) base[column][r] = real(row[column]);
    }
  }

  void draw(const AccumulateArgs& a, i64 first) {
    auto& noise = scratch;
    for (int column = 0; column < DIM; column += 4) {
      u32 words[4][ROWS];
      for (int r = 0; r < ROWS; ++r) {
        const mw::Bits bits = ProposalRandom{a.seed, first + r}.noise_bits(column / 4);
        for (int i = 0; i < 4; ++i) words[i][r] = bits.word[i];
      }
      for (int i = 0; i < 4 && column + i < DIM; i += 2) {
        real *even = noise[column + i], *odd = noise[column + i + 1];
        FOR_EACH_SAMPLE() mw::to_normals(words[i][r], words[i + 1][r], even[r], odd[r]);
      }
    }
    for (int r = 0; r < ROWS; ++r) {
      const int k = ProposalRandom{a.seed, first + r}.component(a.cumulative_weights, int(a.proposal_count));
      const Component<PROPOSAL_DENSE> from(a.proposal, k);
      real moved[PADDED];
      for (int i = 0; i < PADDED; ++i) moved[i] = from.remainder()[i];
      for (int j = 0; j < DIM; ++j) {
        if constexpr (PROPOSAL_DENSE) {
          MW_SIMD()
          for (int i = 0; i < PADDED; ++i) moved[i] += from.scale()[j * PADDED + i] * noise[j][r];
        } else {
          moved[j] += from.scale()[j] * noise[j][r];
        }
      }
      for (int i = 0; i < DIM; ++i) base[i][r] = from.mean()[i], step[i][r] = moved[i];
    }
  }

  template <bool DENSE> void log_density(const real* table, int count, real (&out)[ROWS]) {
    auto& difference = scratch;
    real peak[ROWS], total[ROWS];
    FOR_EACH_SAMPLE() peak[r] = mw::lowest<real>(), total[r] = 0;
    for (int k = 0; k < count; ++k) {
      const Component<DENSE> component(table, k);
      real distance[ROWS] = {};
      for (int i = 0; i < DIM; ++i) {
        const real mean = component.mean()[i], shift = component.shift()[i];
        real white[ROWS];
        FOR_EACH_SAMPLE() difference[i][r] = minus(r, i, mean), white[r] = shift;
        for (int j = DENSE ? 0 : i; j <= i; ++j) {
          const real entry = component.whitener()[DENSE ? j * PADDED + i : i];
          FOR_EACH_SAMPLE() white[r] += entry * difference[j][r];
        }
        FOR_EACH_SAMPLE() distance[r] += white[r] * white[r];
      }
      const real log_peak = component.log_peak();
      FOR_EACH_SAMPLE() mw::add_log_term(log_peak - real(0.5) * distance[r], peak[r], total[r]);
    }
    FOR_EACH_SAMPLE() out[r] = peak[r] + mw::log(total[r]);
  }

  void add_to(double* record, const real (&log_weights)[ROWS], const real* centre) const {
    real peak = real(record[PEAK]);
    for (int r = 0; r < ROWS; ++r) peak = mw::max(log_weights[r], peak);
    if (peak > record[PEAK]) {
      const double ratio = mw::exp(record[PEAK] - peak);
      for (int entry = WEIGHTS; entry < RECORD; ++entry) record[entry] *= rescaling(entry, ratio);
      record[PEAK] = peak;
    }
    real weight[ROWS], sum = 0, sum_of_squares = 0;
    FOR_EACH_SAMPLE(reduction(+ : sum, sum_of_squares)) {
      weight[r] = mw::exp(log_weights[r] - peak);
      sum += weight[r];
      sum_of_squares += weight[r] * weight[r];
    }
    record[WEIGHTS] += sum;
    record[SQUARES] += sum_of_squares;
    for (int column = 0; column < DIM; ++column) {
      real moment = 0, origin = centre[column];
      FOR_EACH_SAMPLE(reduction(+ : moment)) moment += weight[r] * minus(r, column, origin);
      record[MOMENTS + column] += moment;
    }
  }
};

// Places past the last row get no weight. Returns the number of rows.
MW_NOINLINE int weigh_tile(const AccumulateArgs& a, i64 first, Tile& tile, real (&log_weights)[ROWS]) {
  const int count = int(mw::min<i64>(a.end - first, ROWS));
  if constexpr (DRAWN) tile.draw(a, first);
  else tile.read(a.samples + first * DIM, count);
  real log_q[ROWS];
  tile.log_density<TARGET_DENSE>(a.target, int(a.target_count), log_weights);
  tile.log_density<PROPOSAL_DENSE>(a.proposal, int(a.proposal_count), log_q);
  FOR_EACH_SAMPLE() log_weights[r] = r < count ? log_weights[r] - log_q[r] : -mw::infinity<real>();
  return count;
}

MW_INLINE void accumulate_block(const AccumulateArgs& a, double* record) {
  Tile& tile = *mw::shared_memory<Tile>();
  double sums[RECORD] = {mw::lowest<real>()};  // a copy: neighbouring records share cache lines
  if (a.begin > 0) __builtin_memcpy(sums, record, sizeof sums);
  for (i64 first = a.begin + mw::block_index() * ROWS; first < a.end; first += mw::block_count() * ROWS) {
    real log_weights[ROWS];
    weigh_tile(a, first, tile, log_weights);
    tile.add_to(sums, log_weights, a.centre);
  }
  __builtin_memcpy(record, sums, sizeof sums);
}

MW_INLINE void write_weights(const AccumulateArgs& a) {
  Tile& tile = *mw::shared_memory<Tile>();
  for (i64 first = a.begin + mw::block_index() * ROWS; first < a.end; first += mw::block_count() * ROWS) {
    real log_weights[ROWS];
    const int count = weigh_tile(a, first, tile, log_weights);
    for (int r = 0; r < count; ++r) {
      const i64 place = first - a.begin + r;
      a.log_weights[place] = log_weights[r];
      for (int column = 0; column < DIM * DRAWN; ++column)
        a.offsets[place * DIM + column] = tile.minus(r, column, a.centre[column]);
    }
  }
}
