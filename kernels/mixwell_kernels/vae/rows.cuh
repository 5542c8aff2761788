// How the variational kernels share out their work: a team takes a row, and its members take
// the row's pieces in turn. Constants: real, TEAM, THREADS, WIDTH (of a piece), WHOLE.
#pragma once
#include "runtime/philox.cuh"
#include "runtime/piece.cuh"

using Team = mw::Team<TEAM>;
using Piece = mw::Piece<real, WIDTH>;
constexpr int PIECE_STRIDE = TEAM * WIDTH;
#if MW_GPU
using Sum = real;  // a member adds few terms
#else
using Sum = double;
#endif

MW_INLINE int first_column() { return Team::lane() * WIDTH; }
MW_INLINE Piece load(const real* row, int first, int length) {
  return mw::load_piece<WIDTH, WHOLE>(row, first, length);
}
MW_INLINE void store(real* row, int first, int length, const Piece& piece) {
  mw::store_piece<WHOLE>(row, first, length, piece);
}

// Calls body(row, live). GPU teams past the end repeat the last row with `live` false, so that
// a warp stays in step.
template <class Body> MW_INLINE void for_each_row(i64 rows, Body body) {
#if MW_GPU
  i64 row = mw::block_index() * (THREADS / TEAM) + Team::index_in_block();
  body(mw::min(row, rows - 1), row < rows);
#else
  i64 span = (rows + mw::block_count() - 1) / mw::block_count();
  i64 end = mw::min(rows, (mw::block_index() + 1) * span);
  for (i64 row = mw::block_index() * span; row < end; ++row) body(row, true);
#endif
}

// Passes a result through, and flags one that is not finite in the mailbox, if there is one.
MW_INLINE real checked(real result, u64 mailbox) {
  if (mailbox && !mw::is_finite(result)) *reinterpret_cast<double*>(mailbox) = 1;
  return result;
}

// A row's standard normal noise: read from `given` if there is one, else made by Philox.
struct Noise {
  const real* given;
  mw::Random random;
  int length;

  MW_INLINE Noise(const real* table, u64 seed, i64 row, i64 stream, int length)
      : given(table ? table + row * length : nullptr),
        random{seed, mw::Purpose::latent_noise, u64(stream), 0},
        length(length) {}

  MW_INLINE Piece piece(int first) const {
    if (given) return load(given, first, length);
    u32 words[WIDTH];
    MW_UNROLL
    for (int quad = 0; quad < WIDTH / 4; ++quad) {
      mw::Bits bits = random.bits(first / 4 + quad);
      MW_UNROLL
      for (int i = 0; i < 4; ++i) words[4 * quad + i] = bits.word[i];
    }
    Piece noise;
    MW_EACH()
    for (int i = 0; i < WIDTH / 2; ++i)
      mw::to_normals(words[2 * i], words[2 * i + 1], noise[2 * i], noise[2 * i + 1]);
    if constexpr (!WHOLE) {
      MW_EACH()
      for (int i = 0; i < WIDTH; ++i) noise[i] = first + i < length ? noise[i] : 0;
    }
    return noise;
  }
};
