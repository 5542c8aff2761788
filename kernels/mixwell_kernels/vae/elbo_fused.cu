// A small batch's whole ELBO in one launch, for the GPU, where launches would cost more than the
// arithmetic. A block takes ROWS rows through every layer and streams the weights from the L2 cache.
// Constants: INPUT, HIDDEN, LATENT, ROWS, and those of rows.cuh with a warp as the team.
#include "vae/elbo_terms.cuh"

constexpr int LANES = 8;    // share a dot product, and read 128 neighbouring bytes of float32
constexpr int OUTPUTS = 4;  // are made at once, so that each load of an input serves them all

// out = in * weight^T, or with a bias, relu(in * weight^T + bias). Rows of `in` past `last` repeat it.
template <int FAN_IN, int FAN_OUT>
MW_INLINE void layer(const real* weight, const real* bias, const real* in, int last,
                     real (&out)[ROWS][FAN_OUT]) {
  constexpr int SWEEP = THREADS / LANES * OUTPUTS, WARP_SHARE = 32 / LANES * OUTPUTS;
  const int lane = mw::thread_index() % LANES;
  auto read = [](const real* row, int first) {
    return mw::load_piece<WIDTH, FAN_IN % WIDTH == 0>(row, first, FAN_IN);
  };
  // The bound is the same for a whole warp, which so stays in step.
  for (int start = mw::thread_index() / 32 * WARP_SHARE; start < FAN_OUT; start += SWEEP) {
    const int first_output = start + mw::thread_index() % 32 / LANES * OUTPUTS;
    real sums[OUTPUTS * ROWS] = {};
    MW_UNROLL_BY(4)
    for (int column = 0; column < FAN_IN; column += LANES * WIDTH) {
      const int first = column + lane * WIDTH;
      MW_UNROLL
      for (int o = 0; o < OUTPUTS; ++o) {
        const Piece weights = read(weight + mw::min(first_output + o, FAN_OUT - 1) * FAN_IN, first);
        MW_UNROLL
        for (int r = 0; r < ROWS; ++r) {
          const Piece inputs = read(in + mw::min(r, last) * FAN_IN, first);
          MW_UNROLL
          for (int i = 0; i < WIDTH; ++i) sums[o * ROWS + r] += weights[i] * inputs[i];
        }
      }
    }
    mw::sum_in_step<LANES>(sums);
    MW_UNROLL
    for (int entry = 0; entry < OUTPUTS * ROWS; ++entry) {
      const int output = first_output + entry / ROWS;
      if (lane != entry % LANES || output >= FAN_OUT) continue;
      const real sum = bias ? sums[entry] + bias[output] : sums[entry];
      out[entry % ROWS][output] = bias && sum < 0 ? 0 : sum;
    }
  }
  __syncthreads();
}

struct Activations {
  alignas(16) real hidden[ROWS][HIDDEN];
  alignas(16) real heads[ROWS][2 * LATENT];
  alignas(16) real z[ROWS][LATENT];
  alignas(16) real logits[ROWS][INPUT];
};

struct FusedArgs {
  const real* x;
  const real* noise;  // null, or (rows, LATENT)
  const real* encoder_weight;
  const real* encoder_bias;
  const real* heads_weight;
  const real* heads_bias;
  const real* decoder_weight;
  const real* decoder_bias;
  const real* output_weight;
  const real* output_bias;
  real* terms;        // (3, rows): elbo, recon, kl
  u64 mailbox;
  i64 rows;
  u64 seed;
};

MW_KERNEL(fused, FusedArgs, THREADS, 1) {
  Activations& shared = *mw::shared_memory<Activations>();
  const i64 first_row = mw::block_index() * ROWS;
  const int last = int(mw::min<i64>(a.rows - first_row, ROWS)) - 1;
  const int r = Team::index_in_block();  // the first warps take a row each between the layers
  const i64 row = first_row + r;

  layer<INPUT>(a.encoder_weight, a.encoder_bias, a.x + first_row * INPUT, last, shared.hidden);
  layer<HIDDEN>(a.heads_weight, nullptr, shared.hidden[0], last, shared.heads);
  real kl = 0;
  if (r <= last) {
    const Noise noise(a.noise, a.seed, row, row, LATENT);
    kl = draw_latent(shared.heads[r], a.heads_bias, noise, LATENT, shared.z[r]);
  }
  __syncthreads();
  layer<LATENT>(a.decoder_weight, a.decoder_bias, shared.z[0], last, shared.hidden);
  layer<HIDDEN>(a.output_weight, nullptr, shared.hidden[0], last, shared.logits);
  if (r > last) return;
  const real recon = cross_entropy(shared.logits[r], a.output_bias, a.x + row * INPUT, INPUT);
  if (Team::lane() != 0) return;
  a.terms[row] = checked(-(recon + kl), a.mailbox);
  a.terms[a.rows + row] = recon;
  a.terms[2 * a.rows + row] = kl;
}
