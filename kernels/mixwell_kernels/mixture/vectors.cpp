// The CPU's sweep. It transposes a tile of rows, so that every vector instruction works across
// rows whatever the model's shape. A component's parameters are one panel of tile_densities.cuh.
// Loops take BLOCK columns by two vectors, which keeps their sums in registers.
#include "mixture/lanes.cuh"
#include "mixture/sweep.cuh"

namespace mixture {

constexpr int PITCH = TILE + 64 / sizeof(real), VECTOR_PITCH = PITCH / LANES;
// Columns whose products with a block fit in the registers: AVX-512 has 32, and narrower vectors have 16.
constexpr int STRIP = VECTOR_BYTES == 64 ? BLOCK : 2;
// Smaller responsibilities count as zero: subnormal numbers are slow.
constexpr real LEAST_LOG_SHARE = sizeof(real) == 4 ? -50 : -300;

// Methods copy the members that their loops use, which the compiler would else read again after each store.
struct Tile {
  int dim, columns, components;  // columns is dim, rounded up to whole blocks
  int vectors;                   // in use, always even
  Vector *x, *offsets, *terms;

  MW_INLINE Tile(int dim, int components)
      : dim(dim), columns((dim + BLOCK - 1) / BLOCK * BLOCK), components(components) {
    x = mw::shared_memory<Vector>();
    offsets = x + columns * VECTOR_PITCH;
    terms = offsets + columns * VECTOR_PITCH;
    for (int i = dim * VECTOR_PITCH; i < columns * VECTOR_PITCH; ++i) x[i] = Vector{};
  }

  // Rows past the end repeat the first, and get no weight.
  MW_NOINLINE void load(const stored* from, int rows) {
    vectors = (rows + 2 * LANES - 1) / (2 * LANES) * 2;
    Vector* const x = this->x;
    const int dim = this->dim, whole = rows / LANES, together = dim / SIDE * SIDE;
    for (int v = 0; v < whole; ++v) {
      const stored* first = from + v * LANES * dim;
      for (int j = 0; j < together; j += SIDE) load_columns(first + j, dim, x + j * VECTOR_PITCH + v, VECTOR_PITCH);
      for (int j = together; j < dim; ++j)
        x[j * VECTOR_PITCH + v] = vector_of([&](int lane) { return real(first[lane * dim + j]); });
    }
    real* cells = reinterpret_cast<real*>(x);
    for (int row = whole * LANES; row < vectors * LANES; ++row)
      for (int j = 0; j < dim; ++j) cells[j * PITCH + row] = real(from[(row < rows ? row * dim : 0) + j]);
  }

  MW_INLINE void diagonal_terms(const real* panel, Vector* out) const {
    for (int v = 0; v < vectors; v += 2) {
      Vector squares[2][2] = {};
      for (int pair = 0; pair < columns; pair += 2) {
        for (int j = 0; j < 2; ++j) {
          const real* column = panel + 3 * (pair + j);
          for (int r = 0; r < 2; ++r) {
            Vector z = (x[(pair + j) * VECTOR_PITCH + v + r] - column[0]) * column[1] + column[2];
            squares[j][r] += z * z;
          }
        }
      }
      for (int r = 0; r < 2; ++r)
        out[v + r] = panel[3 * columns] - real(0.5) * (squares[0][r] + squares[1][r]);
    }
  }

  MW_NOINLINE void dense_terms(const real* panel, Vector* out) const {
    const real *centre = panel + columns * columns, *bias = centre + columns, peak = bias[columns];
    for (int v = 0; v < vectors; v += 2) {
      Vector squares[2] = {};
      for (int first = 0; first < columns; first += BLOCK) {
        Vector z[BLOCK][2];
        for (int i = 0; i < BLOCK; ++i) z[i][0] = z[i][1] = bias[first + i] - Vector{};
        for (int j = 0, end = mw::min(first + BLOCK, dim); j < end; ++j) {
          Vector left = x[j * VECTOR_PITCH + v] - centre[j], right = x[j * VECTOR_PITCH + v + 1] - centre[j];
          for (int i = 0; i < BLOCK; ++i) {
            real entry = panel[j * columns + first + i];
            z[i][0] += entry * left;
            z[i][1] += entry * right;
          }
        }
        for (int i = 0; i < BLOCK; ++i)
          for (int r = 0; r < 2; ++r) squares[r] += z[i][r] * z[i][r];
      }
      for (int r = 0; r < 2; ++r) out[v + r] = peak - real(0.5) * squares[r];
    }
  }

  // Turns the log terms into weighted responsibilities, and returns the tile's log-likelihood.
  MW_NOINLINE double normalise(const double* row_weights, int rows) {
    alignas(64) real largest[TILE], sums[TILE], scales[TILE];
    real* cells = reinterpret_cast<real*>(terms);
    const int padded = vectors * LANES;
    for (int row = 0; row < padded; ++row) largest[row] = cells[row], sums[row] = 0;
    for (int k = 1; k < components; ++k) {
      MW_SIMD()
      for (int row = 0; row < padded; ++row) largest[row] = mw::max(largest[row], cells[k * PITCH + row]);
    }
    for (int k = 0; k < components; ++k) {
      real* shares = cells + k * PITCH;
      MW_SIMD()
      for (int row = 0; row < padded; ++row)
        shares[row] = mw::max(LEAST_LOG_SHARE, shares[row] - largest[row]);
      MW_SIMD()
      for (int row = 0; row < padded; ++row) {
        real share = mw::exp(shares[row]);
        sums[row] += shares[row] = share * real(shares[row] != LEAST_LOG_SHARE);
      }
    }
    alignas(64) double weights[TILE];
    for (int row = 0; row < rows; ++row) weights[row] = row_weights ? row_weights[row] : 1.0;
    for (int row = rows; row < padded; ++row) weights[row] = 0;
    MW_SIMD()
    for (int row = 0; row < padded; ++row) largest[row] += mw::log(sums[row]);
    double log_likelihood = 0;
    MW_SIMD(reduction(+ : log_likelihood))
    for (int row = 0; row < padded; ++row) {
      log_likelihood += weights[row] * double(largest[row]);
      scales[row] = real(weights[row]) / sums[row];
    }
    for (int k = 0; k < components; ++k)
      for (int v = 0; v < vectors; ++v)
        terms[k * VECTOR_PITCH + v] *= reinterpret_cast<const Vector*>(scales)[v];
    return log_likelihood;
  }

  // `partial` starts at this component's count.
  MW_NOINLINE void add_moments(const Vector* shares, const double* centre, double* partial, bool covariance) {
    const Moments moments{dim, DIAGONAL};
    const Vector* const x = this->x;
    Vector* const offsets = this->offsets;
    const int vectors = this->vectors;
    Vector counts[2] = {};
    for (int v = 0; v < vectors; v += 2) counts[0] += shares[v], counts[1] += shares[v + 1];
    const double added = totals<1>({counts[0] + counts[1]})[0];
    if (added == 0) return;
    partial[0] += added;
    for (int down = 0; down < dim; down += BLOCK) {
      Vector sums[(1 + DIAGONAL) * BLOCK] = {};  // the block's first moments, then its second ones
      real middle[BLOCK];
      for (int i = 0; i < BLOCK; ++i) middle[i] = down + i < dim ? real(centre[down + i]) : 0;
      for (int v = 0; v < vectors; ++v) {
        const Vector share = shares[v];
        for (int i = 0; i < BLOCK; ++i) {
          const int at = (down + i) * VECTOR_PITCH + v;
          const Vector offset = x[at] - middle[i], product = share * offset;
          sums[i] += product;
          if constexpr (DIAGONAL) sums[BLOCK + i] += product * offset;
          else offsets[at] = offset;
        }
      }
      const auto found = totals(sums);
      for (int i = 0; i < BLOCK && down + i < dim; ++i) {
        partial[moments.first(down + i) * components] += found[i];
        if (DIAGONAL) partial[moments.second(down + i, down + i) * components] += found[BLOCK + i];
      }
      if (DIAGONAL || !covariance) continue;
      for (int across = 0; across < down; across += BLOCK)
        for (int i = 0; i < BLOCK && down + i < dim; i += STRIP) add_products<STRIP, false>(shares, down + i, across, partial);
      add_products<BLOCK, true>(shares, down, down, partial);
    }
  }

  // The second moments of HEIGHT columns with a block of columns, which may be themselves.
  template <int HEIGHT, bool ITSELF>
  MW_INLINE void add_products(const Vector* shares, int down, int across, double* partial) {
    const Vector *left = offsets + down * VECTOR_PITCH, *right = offsets + across * VECTOR_PITCH;
    Vector sums[HEIGHT * BLOCK] = {};
    for (int v = 0; v < vectors; ++v) {
      for (int i = 0; i < HEIGHT; ++i) {
        const Vector weighted = shares[v] * left[i * VECTOR_PITCH + v];
        for (int j = 0; j < (ITSELF ? i + 1 : BLOCK); ++j)
          sums[i * BLOCK + j] += weighted * right[j * VECTOR_PITCH + v];
      }
    }
    const auto found = totals(sums);
    for (int i = 0; i < HEIGHT && down + i < dim; ++i) {
      double* row = partial + Moments{dim, DIAGONAL}.second(down + i, across) * components;
      for (int j = 0; j < (ITSELF ? i + 1 : BLOCK); ++j) row[j * components] += found[i * BLOCK + j];
    }
  }
};

}  // namespace mixture

MW_KERNEL(sweep, SweepArgs, 1) {
  using namespace mixture;
  const Chunk chunk = a.chunks[mw::block_index()];
  const Control& control = a.controls[chunk.fit];
  if (!control.active()) return;
  const int components = int(a.components), dim = int(a.dim);
  const int statistics = Moments{dim, DIAGONAL}.size() * components;
  double* partial = a.partials ? a.partials + mw::block_index() * (statistics + 1) : nullptr;
  if (partial)
    for (int i = 0; i <= statistics; ++i) partial[i] = 0;

  // Nothing reads the second moments of a step of k-means, or of a closing sweep.
  const bool covariance = control.iteration >= -1 && control.status != CLOSING;
  Tile tile(dim, components);
  for (i64 done = 0; done < chunk.rows; done += TILE) {
    const i64 first_row = chunk.first_row + done;
    const int rows = int(mw::min<i64>(TILE, chunk.rows - done));
    tile.load(a.x + first_row * dim, rows);
    for (int k = 0; k < components; ++k) {
      const real* panel = a.panels + chunk.fit * a.panel_stride + k * (a.panel_stride / components);
      if (DIAGONAL) tile.diagonal_terms(panel, tile.terms + k * VECTOR_PITCH);
      else tile.dense_terms(panel, tile.terms + k * VECTOR_PITCH);
    }
    if (!partial) {
      for (int row = 0; row < rows; ++row)
        write_scores(a, first_row + row, reinterpret_cast<real*>(tile.terms) + row, PITCH,
                     control.peak_offset);
      continue;
    }
    partial[statistics] += tile.normalise(a.row_weights ? a.row_weights + first_row : nullptr, rows);
    for (int k = 0; k < components; ++k) {
      Component<const double> component(a.records, chunk.fit * components + k, dim, DIAGONAL);
      tile.add_moments(tile.terms + k * VECTOR_PITCH, component.centre(), partial + k, covariance);
    }
  }
}
