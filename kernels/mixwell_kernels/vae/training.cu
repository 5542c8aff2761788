// The kernels of one Adam step on minus the mean ELBO of a batch. step.py joins them up.
//
// Each activation ends in a column of ones, and then zeros up to a multiple of 4. So a bias is one more
// column of its weights. Gradients are zero in those columns, which keeps the weights' padding at zero.
#include "vae/stage.cuh"

// torch.optim.Adam's defaults.
constexpr double FIRST_DECAY = 0.9, SECOND_DECAY = 0.999, EPSILON = 1e-8;

// An activation's value in a column, given what it would be if the column were not padding.
MW_INLINE real padded(real value, int column, int length) {
  return column < length ? value : real(column == length);
}

struct GatherArgs {
  const real* x;     // (count, length)
  const i64* order;  // of the rows in this epoch
  const i64* clock;
  real* out;         // (rows, width)
  real* shares;
  real* rates;
  i64 rows;
  i64 width;
  i64 length;
  i64 count;
  i64 batch_size;
  i64 first_step;    // of any epoch
  double learning_rate;
};

// Starts a step. Everything that differs between steps follows from the clock, so a graph can be replayed.
MW_KERNEL(gather, GatherArgs, THREADS) {
  const i64 step = *a.clock, steps = (a.count + a.batch_size - 1) / a.batch_size;
  const i64 start = (step - a.first_step) % steps * a.batch_size;
  const i64 taken = mw::min(a.batch_size, a.count - start);
  const int width = int(a.width), length = int(a.length);
  for_each_row(a.rows, [&](i64 row, bool live) {
    if (!live) return;
    const real* source = a.x + (row < taken ? a.order[start + row] : 0) * length;
    for (int first = first_column(); first < length; first += PIECE_STRIDE) {
      Piece piece = mw::load_piece<WIDTH, false>(source, first, row < taken ? length : 0);
      MW_EACH()
      for (int i = 0; i < WIDTH; ++i) piece[i] = padded(piece[i], first + i, length);
      store(a.out + row * width, first, width, piece);
    }
    if (Team::lane() == 0) a.shares[row] = row < taken ? real(1) / real(taken) : 0;
    if (Team::lane() != 0 || row != 0) return;
    a.rates[0] = real(a.learning_rate / -mw::expm1((step + 1) * mw::log(FIRST_DECAY)));
    a.rates[1] = real(1 / mw::sqrt(-mw::expm1((step + 1) * mw::log(SECOND_DECAY))));
  });
}

// A hidden layer. NaN passes through its ReLU.
MW_KERNEL(activate, StageArgs, THREADS) {
  const int width = int(a.columns), length = int(a.length);
  for_each_piece<Form::forward>(a, [&](i64 row, int first, const Piece* sums) {
    Piece hidden;
    MW_EACH()
    for (int i = 0; i < WIDTH; ++i) hidden[i] = padded(sums[0][i] < 0 ? 0 : sums[0][i], first + i, length);
    store(a.out + row * width, first, width, hidden);
  });
}

// The posterior, its KL divergence, and z. Keeps, for each row: the KL's gradients in the mean and in the
// log variance, and z's derivative in the log variance.
MW_KERNEL(draw, StageArgs, THREADS) {
  const int width = int(a.columns / 2), length = int(a.length);
  const u64 step = *a.clock;
  for_each_piece<Form::forward, 2>(a, [&](i64 row, int first, const Piece* sums) {
    Noise source(nullptr, a.seed, row, row + (step >> 32 << 32), length);
    source.random.iteration = u32(step);
    const Piece noise = source.piece(first);
    const real share = a.shares[row];
    Piece z, kept[3];
    real kl = 0;
    MW_EACH(reduction(+ : kl))
    for (int i = 0; i < WIDTH; ++i) {
      const bool counts = (share > 0) & (first + i < length);
      const real mean = counts ? sums[0][i] : 0, log_var = counts ? sums[1][i] : 0;
      const real offset = mw::fast_exp(real(0.5) * log_var) * noise[i], excess = mw::expm1(log_var);
      z[i] = padded(mean + offset, first + i, length);
      kept[0][i] = share * mean;
      kept[1][i] = share * real(0.5) * excess;
      kept[2][i] = real(0.5) * offset;
      kl += mean * mean + (excess - log_var);
    }
    store(a.out + row * width, first, width, z);
    MW_UNROLL
    for (int part = 0; part < 3; ++part) store(a.kept + (3 * row + part) * width, first, width, kept[part]);
    a.losses[(row * width + first) / 4] += real(0.5) * kl;
  });
}

// The cross-entropy and its gradient in the logits, which are never stored. `kept` is the batch.
MW_KERNEL(score, StageArgs, THREADS) {
  const int width = int(a.columns), length = int(a.length);
  for_each_piece<Form::forward>(a, [&](i64 row, int first, const Piece* sums) {
    const Piece x = load(a.kept + row * width, first, width);
    const real share = a.shares[row];
    Piece gradient;
    real loss = 0;
    MW_EACH(reduction(+ : loss))
    for (int i = 0; i < WIDTH; ++i) {
      const bool counts = (share > 0) & (first + i < length);
      const real logit = sums[0][i], odds = mw::fast_exp(-mw::abs(logit));
      const real miss = real(logit > 0) - x[i], doubt = odds * mw::fast_reciprocal(1 + odds);
      const real term = miss * logit + mw::log1p(odds), slope = miss + (logit > 0 ? -doubt : doubt);
      gradient[i] = counts ? share * slope : 0;
      loss += counts ? term : 0;
    }
    a.losses[(row * width + first) / 4] += loss;
    store(a.out + row * width, first, width, gradient);
    if (row == 0 && first == 0) ++*a.clock;  // its readers in this step have finished
  });
}

// Back through a layer and the ReLU before it. `kept` is that ReLU's output.
MW_KERNEL(activate_backward, StageArgs, THREADS) {
  const int width = int(a.columns), length = int(a.length);
  for_each_piece<Form::backward>(a, [&](i64 row, int first, const Piece* sums) {
    Piece piece = load(a.kept + row * width, first, width);
    MW_EACH()
    for (int i = 0; i < WIDTH; ++i) piece[i] = (piece[i] > 0) & (first + i < length) ? sums[0][i] : 0;
    store(a.out + row * width, first, width, piece);
  });
}

// Back through the decoder's first layer and the draw, to the mean and the log variance.
MW_KERNEL(draw_backward, StageArgs, THREADS) {
  const int width = int(a.columns), length = int(a.length);
  for_each_piece<Form::backward>(a, [&](i64 row, int first, const Piece* sums) {
    const real* kept = a.kept + 3 * row * width;
    Piece mean = load(kept, first, width), log_var = load(kept + width, first, width);
    const Piece slope = load(kept + 2 * width, first, width);
    MW_EACH()
    for (int i = 0; i < WIDTH; ++i) {
      const real z = first + i < length ? sums[0][i] : 0;
      mean[i] += z;
      log_var[i] += z * slope[i];
    }
    store(a.out + 2 * row * width, first, width, mean);
    store(a.out + (2 * row + 1) * width, first, width, log_var);
  });
}

// A layer's gradient, and Adam's update of it (Kingma and Ba 2015). `kept` is (2, rows, columns).
MW_KERNEL(update, StageArgs, THREADS) {
  const int width = int(a.columns);
  const real rate = a.rates[0], correction = a.rates[1];
  for_each_piece<Form::outer>(a, [&](i64 row, int first, const Piece* sums) {
    real *weight_row = a.out + row * width, *mean_row = a.kept + row * width;
    real* square_row = mean_row + a.rows * width;
    Piece weight = load(weight_row, first, width), mean = load(mean_row, first, width);
    Piece square = load(square_row, first, width);
    MW_EACH()
    for (int i = 0; i < WIDTH; ++i) {
      const real gradient = sums[0][i];
      mean[i] += real(1 - FIRST_DECAY) * (gradient - mean[i]);
      square[i] += real(1 - SECOND_DECAY) * (gradient * gradient - square[i]);
      const real spread = mw::fast_sqrt(square[i]) * correction + real(EPSILON);
      weight[i] -= rate * mean[i] * mw::fast_reciprocal(spread);
    }
    store(weight_row, first, width, weight);
    store(mean_row, first, width, mean);
    store(square_row, first, width, square);
  });
}
