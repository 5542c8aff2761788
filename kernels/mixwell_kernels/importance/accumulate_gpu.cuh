// The GPU's pass. A team of up to a warp holds ROWS samples in registers, so that each parameter
// that it loads serves them all. Its members hold a row's quads (four values) in turn.
#pragma once

using Team = mw::Team<TEAM>;
using Quad = mw::Piece<real, 4>;
constexpr int QUADS = PADDED / (4 * TEAM), SLOTS = 4 * QUADS;  // of one member
constexpr int TEAMS = THREADS / TEAM;

MW_INLINE int column_of(int slot, int lane = Team::lane()) { return (slot / 4 * TEAM + lane) * 4 + slot % 4; }
// False where a slot is padding in every member, which the compiler then drops.
MW_INLINE bool used(int slot) { return column_of(slot, 0) < DIM; }
MW_INLINE Quad own_quad(const real* vector, int quad) {
  return *reinterpret_cast<const Quad*>(vector + column_of(4 * quad));
}

// out[r] += matrix * in[r].
template <bool DENSE, int N>
MW_INLINE void add_product(const real* matrix, const real (&in)[N][SLOTS], real (&out)[N][SLOTS]) {
  MW_UNROLL
  for (int slot = 0; slot < SLOTS; ++slot) {
    if (!used(slot)) continue;
    if constexpr (!DENSE) {
      const real entry = own_quad(matrix, slot / 4)[slot % 4];
      MW_UNROLL
      for (int r = 0; r < N; ++r) out[r][slot] += entry * in[r][slot];
    } else {
      MW_UNROLL_BY(2)
      for (int owner = 0; owner < TEAM; ++owner) {
        real value[N];
        MW_UNROLL
        for (int r = 0; r < N; ++r)
          value[r] = TEAM > 1 ? __shfl_sync(~0u, in[r][slot], owner, TEAM) : in[r][slot];
        MW_UNROLL
        for (int quad = slot / 4; quad < QUADS; ++quad) {
          const Quad entries = own_quad(matrix + column_of(slot, owner) * PADDED, quad);
          MW_UNROLL
          for (int i = 0; i < 4; ++i) {
            if (TEAM == 1 && 4 * quad + i < slot) continue;  // above the diagonal
            MW_UNROLL
            for (int r = 0; r < N; ++r) out[r][4 * quad + i] += entries[i] * value[r];
          }
        }
      }
    }
  }
}

// A drawn point stays the sum of its component's mean and a step, and is never rounded to one value.
struct Points {
  real base[ROWS][SLOTS], step[ROWS][SLOTS];

  MW_INLINE real minus(int r, int slot, real origin) const {
    return DRAWN ? base[r][slot] - origin + step[r][slot] : base[r][slot] - origin;
  }

  MW_INLINE void read(int r, const stored* row) {
    MW_UNROLL
    for (int quad = 0; quad < QUADS; ++quad) {
      const auto values = mw::load_piece<4, DIM % 4 == 0>(row, column_of(4 * quad), DIM);
      MW_UNROLL
      for (int i = 0; i < 4; ++i) base[r][4 * quad + i] = real(values[i]);
    }
  }

  MW_INLINE void draw(int r, const AccumulateArgs& a, i64 row) {
    const ProposalRandom random{a.seed, row};
    const int k = random.component(a.cumulative_weights, int(a.proposal_count));
    const Component<PROPOSAL_DENSE> from(a.proposal, k);
    real noise[1][SLOTS], moved[1][SLOTS];
    MW_UNROLL
    for (int quad = 0; quad < QUADS; ++quad) {
      const mw::Bits bits = random.noise_bits(column_of(4 * quad) / 4);
      const Quad mean = own_quad(from.mean(), quad), remainder = own_quad(from.remainder(), quad);
      mw::to_normals(bits.word[0], bits.word[1], noise[0][4 * quad], noise[0][4 * quad + 1]);
      mw::to_normals(bits.word[2], bits.word[3], noise[0][4 * quad + 2], noise[0][4 * quad + 3]);
      MW_UNROLL
      for (int i = 0; i < 4; ++i) base[r][4 * quad + i] = mean[i], moved[0][4 * quad + i] = remainder[i];
    }
    add_product<PROPOSAL_DENSE>(from.scale(), noise, moved);
    MW_UNROLL
    for (int slot = 0; slot < SLOTS; ++slot) step[r][slot] = moved[0][slot];
  }
};

template <bool DENSE>
MW_INLINE void log_density(const real* table, int count, const Points& points, real (&out)[ROWS]) {
  real peak[ROWS], total[ROWS];
  MW_UNROLL
  for (int r = 0; r < ROWS; ++r) peak[r] = mw::lowest<real>(), total[r] = 0;
  MW_UNROLL_BY(1)
  for (int k = 0; k < count; ++k) {
    const Component<DENSE> component(table, k);
    real difference[ROWS][SLOTS], white[ROWS][SLOTS], distance[ROWS] = {};
    MW_UNROLL
    for (int quad = 0; quad < QUADS; ++quad) {
      const Quad mean = own_quad(component.mean(), quad), shift = own_quad(component.shift(), quad);
      MW_UNROLL
      for (int i = 0; i < 4; ++i) {
        MW_UNROLL
        for (int r = 0; r < ROWS; ++r) {
          difference[r][4 * quad + i] = points.minus(r, 4 * quad + i, mean[i]);
          white[r][4 * quad + i] = shift[i];
        }
      }
    }
    add_product<DENSE>(component.whitener(), difference, white);
    MW_UNROLL
    for (int slot = 0; slot < SLOTS; ++slot) {
      MW_UNROLL
      for (int r = 0; r < ROWS; ++r)
        if (used(slot)) distance[r] += white[r][slot] * white[r][slot];
    }
    mw::sum_in_step<TEAM>(distance);
    MW_UNROLL
    for (int r = 0; r < ROWS; ++r)
      mw::add_log_term(component.log_peak() - real(0.5) * distance[r], peak[r], total[r]);
  }
  MW_UNROLL
  for (int r = 0; r < ROWS; ++r) out[r] = peak[r] + mw::fast_log(total[r]);
}

// A team's running sums, scaled to the largest log weight that it has seen.
struct Sums {
  real peak = mw::lowest<real>();
  double weights = 0, squares = 0, moments[SLOTS] = {};

  MW_INLINE void raise_peak(real higher) {
    const double ratio = mw::fast_exp(peak - higher);
    peak = higher;
    weights *= ratio;
    squares *= ratio * ratio;
    MW_UNROLL
    for (int slot = 0; slot < SLOTS; ++slot) moments[slot] *= ratio;
  }

  MW_INLINE void add(const Points& points, const real (&log_weights)[ROWS], const real* centre) {
    real highest = peak, weight[ROWS], sum = 0, sum_of_squares = 0;
    MW_UNROLL
    for (int r = 0; r < ROWS; ++r) highest = mw::max(log_weights[r], highest);
    if (highest > peak) raise_peak(highest);
    MW_UNROLL
    for (int r = 0; r < ROWS; ++r) {
      weight[r] = mw::fast_exp(log_weights[r] - peak);
      sum += weight[r];
      sum_of_squares += weight[r] * weight[r];
    }
    weights += sum;
    squares += sum_of_squares;
    MW_UNROLL
    for (int slot = 0; slot < SLOTS; ++slot) {
      if (!used(slot)) continue;
      real moment = 0, origin = own_quad(centre, slot / 4)[slot % 4];
      MW_UNROLL
      for (int r = 0; r < ROWS; ++r) moment += weight[r] * points.minus(r, slot, origin);
      moments[slot] += moment;
    }
  }

  // Merges the block's teams, and with `resume` what the record already holds.
  MW_INLINE void write(double* record, bool resume) {
    __shared__ double by_warp[THREADS / 32][RECORD];
    const real earlier = resume ? real(record[PEAK]) : mw::lowest<real>();
    raise_peak(mw::max(earlier, mw::Team<THREADS>::maximum(peak)));
    auto post = [](int entry, double value) {
      MW_UNROLL
      for (int distance = 16; distance >= TEAM; distance /= 2) value += __shfl_xor_sync(~0u, value, distance);
      const int writers = entry < MOMENTS ? 1 : TEAM;
      if (mw::thread_index() % 32 < writers && entry < RECORD)
        by_warp[mw::thread_index() / 32][entry] = value;
    };
    post(WEIGHTS, weights);
    post(SQUARES, squares);
    MW_UNROLL
    for (int slot = 0; slot < SLOTS; ++slot)
      if (used(slot)) post(MOMENTS + column_of(slot), moments[slot]);
    __syncthreads();
    for (int entry = WEIGHTS + mw::thread_index(); entry < RECORD; entry += THREADS) {
      double sum = resume ? record[entry] * rescaling(entry, mw::exp(double(earlier) - peak)) : 0;
      for (int warp = 0; warp < THREADS / 32; ++warp) sum += by_warp[warp][entry];
      record[entry] = sum;
    }
    if (mw::thread_index() == 0) record[PEAK] = peak;
  }
};

constexpr int TILE = ROWS * TEAMS;

// Teams past the end repeat the last row with no weight, so that warps stay in step.
MW_INLINE void weigh_tile(const AccumulateArgs& a, i64 tile, Points& points, real (&log_weights)[ROWS]) {
  const int last = int(mw::min<i64>(a.end - tile, TILE)) - 1;
  MW_UNROLL
  for (int r = 0; r < ROWS; ++r) {
    const i64 row = tile + mw::min(r * TEAMS + Team::index_in_block(), last);
    if constexpr (DRAWN) points.draw(r, a, row);
    else points.read(r, a.samples + row * DIM);
  }
  real log_q[ROWS];
  log_density<TARGET_DENSE>(a.target, int(a.target_count), points, log_weights);
  log_density<PROPOSAL_DENSE>(a.proposal, int(a.proposal_count), points, log_q);
  MW_UNROLL
  for (int r = 0; r < ROWS; ++r) {
    const bool live = r * TEAMS + Team::index_in_block() <= last;
    log_weights[r] = live ? log_weights[r] - log_q[r] : -mw::infinity<real>();
  }
}

MW_INLINE void accumulate_block(const AccumulateArgs& a, double* record) {
  Sums sums;
  for (i64 tile = a.begin + mw::block_index() * TILE; tile < a.end; tile += mw::block_count() * TILE) {
    Points points;
    real log_weights[ROWS];
    weigh_tile(a, tile, points, log_weights);
    sums.add(points, log_weights, a.centre);
  }
  sums.write(record, a.begin > 0);
}

MW_INLINE void write_weights(const AccumulateArgs& a) {
  for (i64 tile = a.begin + mw::block_index() * TILE; tile < a.end; tile += mw::block_count() * TILE) {
    Points points;
    real log_weights[ROWS];
    weigh_tile(a, tile, points, log_weights);
    MW_UNROLL
    for (int r = 0; r < ROWS; ++r) {
      const i64 place = tile - a.begin + r * TEAMS + Team::index_in_block();
      if (place >= a.end - a.begin) continue;
      if (Team::lane() == 0) a.log_weights[place] = log_weights[r];
      MW_UNROLL
      for (int quad = 0; quad < QUADS * DRAWN; ++quad) {
        Quad offsets = own_quad(a.centre, quad);
        MW_UNROLL
        for (int i = 0; i < 4; ++i) offsets[i] = points.minus(r, 4 * quad + i, offsets[i]);
        mw::store_piece<DIM % 4 == 0>(a.offsets + place * DIM, column_of(4 * quad), DIM, offsets);
      }
    }
  }
}
