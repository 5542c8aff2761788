// The CPU's sweep. It transposes a tile of rows, so that every vector instruction works across
// rows whatever the model's shape. A component's parameters are one panel of tile_densities.cuh.
// Loops take BLOCK columns by two vectors, which keeps their sums in registers.
#include "mixture/sweep.cuh"

namespace mixture {

#if defined(__AVX512F__)
constexpr int VECTOR_BYTES = 64;
#elif defined(__AVX__)
constexpr int VECTOR_BYTES = 32;
#else
constexpr int VECTOR_BYTES = 16;
#endif
typedef real Vector __attribute__((vector_size(VECTOR_BYTES)));
constexpr int LANES = VECTOR_BYTES / sizeof(real);
constexpr int PITCH = TILE + 64 / sizeof(real), VECTOR_PITCH = PITCH / LANES;
// Smaller responsibilities count as zero: subnormal numbers are slow.
constexpr real LEAST_LOG_SHARE = sizeof(real) == 4 ? -50 : -300;

template <int BYTES> MW_INLINE real lane_sum(const real* lanes) {
  if constexpr (BYTES == 2 * sizeof(real)) {
    return lanes[0] + lanes[1];
  } else {
    typedef real Half __attribute__((vector_size(BYTES / 2)));
    Half folded = reinterpret_cast<const Half*>(lanes)[0] + reinterpret_cast<const Half*>(lanes)[1];
    return lane_sum<BYTES / 2>(reinterpret_cast<const real*>(&folded));
  }
}
MW_INLINE double total(Vector sums) { return lane_sum<VECTOR_BYTES>(reinterpret_cast<const real*>(&sums)); }

struct Tile {
  int dim, columns, components;  // columns is dim, rounded up to whole blocks
  int vectors;                   // in use, always even
  Vector *x, *offsets, *weighted, *terms;

  MW_INLINE Tile(int dim, int components)
      : dim(dim), columns((dim + BLOCK - 1) / BLOCK * BLOCK), components(components) {
    x = mw::shared_memory<Vector>();
    offsets = x + columns * VECTOR_PITCH;
    weighted = offsets + columns * VECTOR_PITCH;
    terms = weighted + columns * VECTOR_PITCH;
    for (int i = dim * VECTOR_PITCH; i < columns * VECTOR_PITCH; ++i)
      x[i] = offsets[i] = weighted[i] = Vector{};
  }

  // Rows past the end repeat the first, and get no weight.
  MW_INLINE void load(const stored* from, int rows) {
    vectors = (rows + 2 * LANES - 1) / (2 * LANES) * 2;
    real* cells = reinterpret_cast<real*>(x);
    for (int row = 0; row < vectors * LANES; ++row)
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

  MW_INLINE void dense_terms(const real* panel, Vector* out) const {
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
  MW_INLINE double normalise(const double* row_weights, int rows) {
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
    double log_likelihood = 0;
    MW_SIMD()
    for (int row = 0; row < padded; ++row) largest[row] += mw::log(sums[row]);
    for (int row = 0; row < padded; ++row) {
      double weight = row >= rows ? 0.0 : row_weights ? row_weights[row] : 1.0;
      log_likelihood += weight * double(largest[row]);
      scales[row] = real(weight) / sums[row];
    }
    for (int k = 0; k < components; ++k)
      for (int v = 0; v < vectors; ++v)
        terms[k * VECTOR_PITCH + v] *= reinterpret_cast<const Vector*>(scales)[v];
    return log_likelihood;
  }

  // `partial` starts at this component's count.
  MW_INLINE void add_moments(const Vector* shares, const double* centre, double* partial) {
    const Moments moments{dim, DIAGONAL};
    Vector count = {};
    for (int v = 0; v < vectors; ++v) count += shares[v];
    double added = total(count);
    if (added == 0) return;
    partial[0] += added;
    for (int i = 0; i < dim; ++i) {
      Vector first[2] = {}, second[2] = {};
      const real middle = real(centre[i]);
      for (int v = 0; v < vectors; v += 2) {
        for (int r = 0; r < 2; ++r) {
          int at = i * VECTOR_PITCH + v + r;
          Vector offset = x[at] - middle, product = shares[v + r] * offset;
          first[r] += product;
          if (DIAGONAL) second[r] += product * offset;
          else offsets[at] = offset, weighted[at] = product;
        }
      }
      partial[moments.first(i) * components] += total(first[0] + first[1]);
      if (DIAGONAL) partial[moments.second(i, i) * components] += total(second[0] + second[1]);
    }
    if (DIAGONAL) return;
    for (int down = 0; down < dim; down += BLOCK) {
      for (int across = 0; across < mw::min(down + BLOCK, dim); across += 2) {
        Vector sums[BLOCK][2] = {};
        for (int v = 0; v < vectors; ++v)
          for (int i = 0; i < BLOCK; ++i)
            for (int j = 0; j < 2; ++j)
              sums[i][j] +=
                  weighted[(down + i) * VECTOR_PITCH + v] * offsets[(across + j) * VECTOR_PITCH + v];
        MW_PRAGMA(GCC unroll 8)
        for (int entry = 0; entry < 2 * BLOCK; ++entry) {
          int i = down + entry / 2, j = across + entry % 2;
          if (j <= i && i < dim)
            partial[moments.second(i, j) * components] += total(sums[entry / 2][entry % 2]);
        }
      }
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
      tile.add_moments(tile.terms + k * VECTOR_PITCH, component.centre(), partial + k);
    }
  }
}
