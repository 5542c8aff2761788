// See products.cuh. Each warp takes tiles of the result through the tensor cores, and reads its operands
// where they lie. A constant's zeros would save them nothing.
#pragma once
#include "runtime/loops.cuh"
#include "runtime/tensor_core.cuh"

constexpr int WARP = TEAM < 32 ? TEAM : 32, WARPS = TEAM / WARP;
constexpr int TILE = 32;  // rows and columns, in large products and in the blocks of factors

MW_INLINE int warp_number() { return Team::lane() / WARP; }

// 16 * HIGH rows and 8 * WIDE columns of a product. Past the operands' edges it repeats their last entries.
template <int HIGH, int WIDE, bool WHOLE_WARP = WARP == 32> struct Tile {
  real sums[HIGH][WIDE][4] = {};

  template <int UNROLLED> MW_INLINE void add(Matrices a, Matrices b, int rows, int columns, int begin, int end) {
    const int g = Team::lane() % 32 / 4, t = Team::lane() % 4;
    MW_UNROLL_BY(UNROLLED)
    for (int first = begin; first < end; first += 8) {
      Operand<real> left[HIGH][4], right[WIDE][2];
      FOR_UNROLLED(side, 2) {
        const int k = first + 2 * t + side;  // any order of the terms will do, and this one reads whole sectors
        FOR_UNROLLED(i, 2 * HIGH)
          left[i / 2][2 * side + i % 2] = Operand<real>::rounded(k < end ? a(mw::min(8 * i + g, rows - 1), k) : real(0));
        FOR_UNROLLED(j, WIDE)
          right[j][side] = Operand<real>::rounded(k < end ? b(k, mw::min(8 * j + g, columns - 1)) : real(0));
      }
      FOR_UNROLLED(i, HIGH) FOR_UNROLLED(j, WIDE) multiply<false>(sums[i][j], sums[i][j], left[i], right[j][0], right[j][1]);
    }
    __syncwarp();  // the result may replace an operand
  }

  template <class Visit> MW_INLINE void each(int rows, int columns, Visit visit) {
    FOR_UNROLLED(high, HIGH) FOR_UNROLLED(wide, WIDE) FOR_UNROLLED(e, 4) {
      const int i = 16 * high + 8 * (e / 2) + Team::lane() % 32 / 4, j = 8 * wide + 2 * (Team::lane() % 4) + e % 2;
      if (i < rows && j < columns) visit(i, j, sums[high][wide][e]);
    }
  }
};

// The same for a team that is less than a warp.
template <int HIGH, int WIDE> struct Tile<HIGH, WIDE, false> {
  real sums[16 * HIGH * 8 * WIDE / WARP];

  template <int> MW_INLINE void add(Matrices a, Matrices b, int rows, int columns, int begin, int end) {
    each(rows, columns, [&](int i, int j, real& sum) {
      sum = 0;
      for (int k = begin; k < end; ++k) sum += a(i, k) * b(k, j);
    });
    Team::sync();
  }

  template <class Visit> MW_INLINE void each(int rows, int columns, Visit visit) {
    rows = mw::min(rows, 16 * HIGH), columns = mw::min(columns, 8 * WIDE);
    MW_UNROLL_BY(1)
    FOR_TEAM(at, rows * columns) visit(at / columns, at % columns, sums[at / WARP]);
  }
};

template <int M, int K, int N, int, int> MW_INLINE void small_product(real* out, Matrices a, Matrices b, int count) {
  if (M * N <= TEAM && K <= 16 && count == 1) {  // an element for each member is the shorter wait
    if (const int at = Team::lane(); at < M * N) {
      real sums[2] = {};
      FOR_UNROLLED(k, K) sums[k % 2] += a(at / N, k) * b(k, at % N);
      out[at] = sums[0] + sums[1];
    }
    return;
  }
  constexpr int DOWN = (M + 15) / 16, ACROSS = (N + 7) / 8;
  MW_UNROLL_BY(1)
  for (int at = warp_number(); at < count * DOWN * ACROSS; at += WARPS) {
    const int m = at / (DOWN * ACROSS), top = at / ACROSS % DOWN * 16, left = at % ACROSS * 8;
    Tile<1, 1> tile;
    tile.template add<4>(a.number(m).from(top, 0), b.number(m).from(0, left), M - top, N - left, 0, K);
    tile.each(M - top, N - left, [&](int i, int j, real sum) { out[(m * M + top + i) * N + left + j] = sum; });
  }
}

// What `tiled_product` does with its result.
enum class Update { set, add, subtract };
enum class Part { whole, upper, mirrored };  // of the tiles; `mirrored` writes the upper ones twice

struct Product {
  Matrices a, b;
  int m, k, n;
  Update update = Update::set;
  Part part = Part::whole;
  int a_zeros = NOWHERE, b_zeros = NOWHERE;
  int count = 1;
};

// `out` has rows `pitch` apart. It may be an operand, if m or n and also k are within one tile.
MW_NOINLINE void tiled_product(real* out, int pitch, const Product p) {
  int turn = 0;
  for (int matrix = 0; matrix < p.count; ++matrix, out += p.m * pitch)
    for (int top = 0; top < p.m; top += TILE) {
      const int first = p.part == Part::whole ? 0 : top, skipped = (warp_number() - turn) & (WARPS - 1);
      turn += (p.n - first + TILE - 1) / TILE;
      for (int left = first + skipped * TILE; left < p.n; left += WARPS * TILE) {
        const int begin = mw::max(p.a_zeros == BELOW_DIAGONAL ? top : 0, p.b_zeros == ABOVE_DIAGONAL ? left : 0);
        const int end = mw::min(p.a_zeros == ABOVE_DIAGONAL ? top + TILE : p.k, p.b_zeros == BELOW_DIAGONAL ? left + TILE : p.k);
        const int rows = p.m - top, columns = p.n - left;
        real* const corner = out + (top * pitch + left);
        Tile<TILE / 16, TILE / 8> tile;
        tile.template add<8 / sizeof(real)>(p.a.number(matrix).from(top, 0), p.b.number(matrix).from(0, left), rows, columns, begin, mw::min(end, p.k));
        // All loads come before the first store, so that they are in flight together.
        const real sign = p.update == Update::add ? 1 : -1;
        if (p.update != Update::set) tile.each(rows, columns, [&](int i, int j, real& sum) { sum = corner[i * pitch + j] + sign * sum; });
        tile.each(rows, columns, [&](int i, int j, real sum) { corner[i * pitch + j] = sum; });
        if (p.part == Part::mirrored && left != top)
          tile.each(rows, columns, [&](int i, int j, real sum) { out[(left + j) * pitch + top + i] = sum; });
      }
    }
}

template <int A_ZEROS, int B_ZEROS> MW_INLINE void large_product(real* out, Matrices a, Matrices b, int count, int m, int k, int n) {
  tiled_product(out, n, {a, b, m, k, n, Update::set, Part::whole, A_ZEROS, B_ZEROS, count});
}

// The wait for memory decides the time of a product with a vector. So each member keeps 128 bytes in flight, in
// loads of WIDTH reals.
template <int WIDTH> struct alignas(WIDTH * sizeof(real)) Run {
  real of[WIDTH];
  static MW_INLINE Run at(const real* first, bool exists) { return exists ? *reinterpret_cast<const Run*>(first) : Run{}; }
};

// A warp takes a few rows at a time.
template <int WIDTH> MW_INLINE void rows_times_vector(real* out, const real* a, int pitch, const real* x, int m, int k) {
  constexpr int ROWS = 4, DEPTH = 32 / sizeof(Run<WIDTH>), STEP = WIDTH * WARP;
  for (int top = ROWS * warp_number(); top < m; top += ROWS * WARPS) {
    real sums[ROWS] = {};
    MW_UNROLL_BY(1)
    for (int first = Team::lane() % WARP * WIDTH; first < k; first += DEPTH * STEP) {
      Run<WIDTH> entries[ROWS][DEPTH];
      FOR_UNROLLED(i, ROWS) FOR_UNROLLED(d, DEPTH)
        entries[i][d] = Run<WIDTH>::at(a + (mw::min(top + i, m - 1) * pitch + first) + d * STEP, first + d * STEP < k);
      FOR_UNROLLED(d, DEPTH) FOR_UNROLLED(w, WIDTH) {
        const real factor = first + d * STEP < k ? x[first + d * STEP + w] : real(0);
        FOR_UNROLLED(i, ROWS) sums[i] += entries[i][d].of[w] * factor;
      }
    }
    mw::Team<WARP>::sum_each(sums);
    FOR_UNROLLED(i, ROWS) if (Team::lane() % WARP == 0 && top + i < m) out[top + i] = sums[i];
  }
}

// A member takes WIDTH rows, and groups of warps share their terms. The last terms come first: after the product
// with the transpose, the cache still has them.
template <int WIDTH> MW_INLINE void columns_times_vector(real* out, const real* a, int pitch, const real* x, real* spare, int m, int k) {
  constexpr int DEPTH = 128 / sizeof(Run<WIDTH>);
  const int span = mw::min((m / WIDTH + WARP - 1) / WARP * WARP, TEAM), groups = TEAM / span, group = Team::lane() / span;
  for (int i = Team::lane() % span * WIDTH; i < m && group < groups; i += span * WIDTH) {
    real sums[WIDTH] = {};
    MW_UNROLL_BY(1)
    for (int last = k - 1 - group * DEPTH; last >= 0; last -= groups * DEPTH) {
      Run<WIDTH> entries[DEPTH];
      FOR_UNROLLED(d, DEPTH) entries[d] = Run<WIDTH>::at(a + ((last - d) * pitch + i), d <= last);
      FOR_UNROLLED(d, DEPTH) FOR_UNROLLED(w, WIDTH) sums[w] += entries[d].of[w] * (d <= last ? x[last - d] : real(0));
    }
    FOR_UNROLLED(w, WIDTH) (groups > 1 ? spare + group * span * WIDTH : out)[i + w] = sums[w];
  }
  if (groups == 1) return;
  Team::sync();
  FOR_TEAM(i, m) {
    real sum = 0;
    for (int other = 0; other < groups; ++other) sum += spare[other * span * WIDTH + i];
    out[i] = sum;
  }
  Team::sync();
}

template <bool BY_ROWS> MW_NOINLINE void times_vector(real* out, Matrices all, Matrices vectors, real* spare, int count, int m, int k) {
  constexpr int WIDE = 16 / sizeof(real);
  for (int matrix = 0; matrix < count; ++matrix, out += m) {
    const real *a = all.number(matrix).first, *x = vectors.number(matrix).first;
    const int pitch = BY_ROWS ? all.row : all.column;
    const bool aligned = reinterpret_cast<u64>(a) % 16 == 0 && (pitch | (BY_ROWS ? k : m)) % WIDE == 0;
    if constexpr (BY_ROWS) aligned ? rows_times_vector<WIDE>(out, a, pitch, x, m, k) : rows_times_vector<1>(out, a, pitch, x, m, k);
    else if (aligned) columns_times_vector<WIDE>(out, a, pitch, x, spare, m, k);
    else columns_times_vector<1>(out, a, pitch, x, spare, m, k);
  }
}
