// Weighted power sums of each column, from which means, variances and their errors follow.
// Rows are dealt to lanes, and the host adds the lanes up. Constants: stored (the values' type).

// With d = value - centre: the sums of w, w d and w d^2, then of w^2 d^p for p from 0 to 4.
constexpr int SUMS = 8;

struct MomentsArgs {
  const stored* values;   // (rows, width); those of weight zero need not be finite
  const double* weights;  // (rows,)
  const double* centre;   // (width,)
  double* sums;           // (lanes, SUMS, width)
  i64 rows;
  i64 width;
  i64 lanes;
};

MW_INLINE void add_powers(double* sums, i64 stride, double weight, double offset) {
  const double first = weight * offset, second = first * offset;
  sums[0] += weight, sums[stride] += first, sums[2 * stride] += second;
  sums[3 * stride] += weight * weight, sums[4 * stride] += weight * first, sums[5 * stride] += first * first;
  sums[6 * stride] += first * second, sums[7 * stride] += second * second;
}

MW_KERNEL(moments, MomentsArgs, 256) {
#if MW_GPU
  // A thread has one column of one lane, so neighbours read neighbouring values.
  const i64 thread = mw::block_index() * mw::block_threads() + mw::thread_index();
  const i64 lane = thread / a.width, column = thread % a.width;
  if (lane >= a.lanes) return;
  const double centre = a.centre[column];
  double sums[SUMS] = {};
  MW_UNROLL_BY(4)
  for (i64 row = lane; row < a.rows; row += a.lanes) {
    const double weight = a.weights[row], offset = a.values[row * a.width + column] - centre;
    add_powers(sums, 1, weight, weight == 0 ? 0 : offset);
  }
  MW_UNROLL
  for (int i = 0; i < SUMS; ++i) a.sums[(lane * SUMS + i) * a.width + column] = sums[i];
#else
  const i64 lane = mw::block_index(), width = a.width;
  double* sums = mw::shared_memory<double>();
  for (i64 i = 0; i < SUMS * width; ++i) sums[i] = 0;
  for (i64 row = lane * a.rows / a.lanes, end = (lane + 1) * a.rows / a.lanes; row < end; ++row) {
    const double weight = a.weights[row], *centre = a.centre;
    const stored* values = a.values + row * width;
    if (weight == 0) continue;
    MW_SIMD()
    for (i64 column = 0; column < width; ++column)
      add_powers(sums + column, width, weight, values[column] - centre[column]);
  }
  __builtin_memcpy(a.sums + lane * SUMS * width, sums, SUMS * width * sizeof(double));
#endif
}
