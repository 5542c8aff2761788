// See blocked.cuh. `tiled_product` writes rows, and so it is given the transpose of each column-major product.
#pragma once

constexpr int BLOCK_PITCH = TILE + 1;

// Factors the block at `a`, whose columns are n apart, and leaves the factor's inverse by rows in `inverse`.
// One elimination does both: what is done to the rows below a pivot is done to the identity too.
MW_INLINE void factor_block(real* a, int n, int size, real* block, real* inverse) {
  auto each_entry = [size](auto visit) {
    MW_UNROLL_BY(TILE * TILE / TEAM <= 4 ? 4 : 1)
    for (int turn = 0; turn < (TILE * TILE + TEAM - 1) / TEAM; ++turn) {
      const int at = turn * TEAM + Team::lane(), i = at % TILE, j = at / TILE;
      if (i < size && j < size) visit(i, j);
    }
    Team::sync();
  };
  auto pivot = [block](int k) { return block[k * BLOCK_PITCH + k] > 0 ? block[k * BLOCK_PITCH + k] : mw::not_a_number<real>(); };
  each_entry([&](int i, int j) { block[i * BLOCK_PITCH + j] = a[j * n + i], inverse[i * BLOCK_PITCH + j] = real(i == j); });
  MW_UNROLL_BY(1)
  for (int k = 0; k + 1 < size; ++k) {
    const real reciprocal = mw::fast_reciprocal(pivot(k));
    each_entry([&](int i, int j) {
      if (i <= k || j > i) return;
      const real other = j > k ? block[j * BLOCK_PITCH + k] : inverse[k * BLOCK_PITCH + j];
      (j > k ? block : inverse)[i * BLOCK_PITCH + j] -= block[i * BLOCK_PITCH + k] * reciprocal * other;
    });
  }
  each_entry([&](int i, int j) {
    a[j * n + i] = i < j ? real(0) : block[i * BLOCK_PITCH + j] / mw::sqrt(pivot(j));
    inverse[i * BLOCK_PITCH + j] /= mw::sqrt(pivot(i));
  });
}

// Inlined, so that CUDA knows when `spare` is shared memory.
MW_INLINE void blocked_cholesky(real* a, real* spare, int count, int n) {
  real* const inverse = spare + TILE * BLOCK_PITCH;
  MW_UNROLL_BY(1)
  for (int matrix = 0; matrix < count; ++matrix, a += n * n) {
    MW_UNROLL_BY(1)
    for (int first = 0; first < n; first += TILE) {
      const int size = mw::min(TILE, n - first), rest = n - first - size;
      real *const corner = a + first * (n + 1), *const panel = corner + size;
      MW_UNROLL_BY(1)
      for (int j = warp_number(); j < size; j += WARPS)
        for (int i = Team::lane() % WARP; i < first; i += WARP) a[(first + j) * n + i] = 0;
      factor_block(corner, n, size, spare, inverse);
      if (!rest) break;
      const Matrices below{panel, 0, 1, n};
      tiled_product(panel, n, {{inverse, 0, BLOCK_PITCH, 1}, below.transposed(), size, size, rest});
      Team::sync();
      tiled_product(panel + size * n, n, {below, below.transposed(), rest, size, rest, Update::subtract, Part::upper});
      Team::sync();
    }
  }
}

// Forward substitution on the identity, a block of rows at a time.
MW_NOINLINE void invert_triangles(real* w, Matrices all, int count, int n) {
  for (int matrix = 0; matrix < count; ++matrix, w += n * n) {
    const Matrices a = all.number(matrix);
    FOR_TEAM(at, n * n) w[at] = 0;
    Team::sync();
    FOR_TEAM(j, n) {  // the diagonal blocks, a column for each member
      const int first = j / TILE * TILE, size = mw::min(TILE, n - first);
      real column[TILE];
      FOR_UNROLLED(i, TILE) column[i] = real(first + i == j);
      MW_UNROLL_BY(1)
      for (int k = 0; k < size; ++k) {  // column[0] is row k's entry, and the others move up
        const real solved = first + k < j ? real(0) : column[0] / a(first + k, first + k);
        FOR_UNROLLED(i, TILE - 1) column[i] = column[i + 1] - a(first + mw::min(k + 1 + i, size - 1), first + k) * solved;
        w[j * n + first + k] = solved;
      }
    }
    Team::sync();
    for (int first = 0; first < n; first += TILE) {
      const int size = mw::min(TILE, n - first), done = first + size;
      const Matrices rows{w + first, 0, n, 1};  // transposed
      tiled_product(w + first, n, {rows, rows.from(first, 0), first, size, size});
      Team::sync();
      tiled_product(w + done, n, {rows, a.from(done, first).transposed(), done, size, n - done, Update::subtract});
      Team::sync();
    }
  }
}

MW_INLINE void square_triangles(real* out, const real* w, int count, int n) {
  const Matrices lower{w, n * n, 1, n};
  tiled_product(out, n, {lower.transposed(), lower, n, n, n, Update::set, Part::mirrored, BELOW_DIAGONAL, ABOVE_DIAGONAL, count});
}

// Gauss-Jordan elimination by rows. A block of columns is eliminated alone, and then applied to the others.
MW_NOINLINE void blocked_invert(real* a, real* notes, real* spare, int count, int n) {
  for (int matrix = 0; matrix < count; ++matrix, a += n * n, notes += n + 3) {
    double log_size = 0;
    real sign = 1;
    for (int first = 0; first < n; first += TILE) {
      const int size = mw::min(TILE, n - first), end = first + size;
      for (int k = first; k < end; ++k) {
        real largest = 0;
        int row = k;
        for (int i = k + Team::lane(); i < n; i += TEAM)
          if (mw::abs(a[i * n + k]) > largest) largest = mw::abs(a[i * n + k]), row = i;
        real best[] = {largest};
        Team::reduce(best, Team::Larger{});
        int chosen[] = {largest == best[0] ? row : k};
        Team::reduce(chosen, Team::Larger{});
        row = chosen[0];
        const real pivot = a[row * n + k], reciprocal = 1 / pivot;
        if (sign != 0) log_size += mw::log(mw::abs(pivot));
        sign *= pivot == 0 ? 0 : (pivot < 0) == (row == k) ? -1 : 1;
        FOR_TEAM(i, n) spare[i] = a[(i == row ? k : i) * n + k];  // the column, after the exchange
        Team::sync();
        FOR_TEAM(j, n) {
          const real entry = a[row * n + j];
          a[row * n + j] = a[k * n + j];
          a[k * n + j] = j < first || j >= end ? entry : j == k ? reciprocal : entry * reciprocal;
        }
        if (Team::lane() == 0) notes[3 + k] = real(row);
        Team::sync();
        FOR_TEAM(at, n * TILE) {
          const int i = at / TILE, j = first + at % TILE;
          if (i != k && j < end) a[i * n + j] = (j == k ? real(0) : a[i * n + j]) - spare[i] * a[k * n + j];
        }
        Team::sync();
      }
      FOR_TEAM(at, size * n)
        if (at % n < first || at % n >= end) spare[at] = a[first * n + at], a[first * n + at] = 0;
      Team::sync();
      const Matrices panel{a + first, 0, n, 1}, rows{spare, 0, n, 1};
      tiled_product(a, n, {panel, rows, n, size, first, Update::add});
      tiled_product(a + end, n, {panel, rows.from(0, end), n, size, n - end, Update::add});
      Team::sync();
    }
    if (Team::lane() == 0) notes[0] = real(log_size), notes[1] = sign;
    FOR_TEAM(i, n)
      for (int k = n - 1; k >= 0; --k) {
        const int other = int(notes[3 + k]);
        const real entry = a[i * n + k];
        a[i * n + k] = a[i * n + other], a[i * n + other] = entry;
      }
  }
}
