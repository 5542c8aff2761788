// A warp's product of a 16 x 8 matrix A and an 8 x 8 matrix B, added to C, with the digits of the type.
// One TF32 product alone would round coefficients by a hundredth of a posterior sd at 100,000 rows.
//
// With g = lane / 4 and t = lane % 4, a lane holds
//   A: (g, t) (g + 8, t) (g, t + 4) (g + 8, t + 4)      B: (t, g) (t + 4, g)
//   C: (g, 2t) (g, 2t + 1) (g + 8, 2t) (g + 8, 2t + 1)
#pragma once
#include "runtime/math.cuh"

#ifdef __CUDACC__

MW_INLINE float upper_bits(float x, u32 half) { return __uint_as_float((__float_as_uint(x) + half) & 0xffffe000u); }

MW_INLINE void mma(float (&c)[4], float a0, float a1, float a2, float a3, float b0, float b1) {
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
      : "r"(__float_as_uint(a0)), "r"(__float_as_uint(a1)), "r"(__float_as_uint(a2)), "r"(__float_as_uint(a3)),
        "r"(__float_as_uint(b0)), "r"(__float_as_uint(b1)));
}

MW_INLINE void mma(double (&c)[4], double a0, double a1, double a2, double a3, double b0, double b1) {
#if __CUDA_ARCH__ >= 900
  asm volatile("mma.sync.aligned.m16n8k8.row.col.f64.f64.f64.f64 {%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
      : "+d"(c[0]), "+d"(c[1]), "+d"(c[2]), "+d"(c[3])
      : "d"(a0), "d"(a1), "d"(a2), "d"(a3), "d"(b0), "d"(b1));
#else
  auto quarter = [](double& c0, double& c1, double a, double b) {
    asm volatile("mma.sync.aligned.m8n8k4.row.col.f64.f64.f64.f64 {%0, %1}, {%2}, {%3}, {%0, %1};"
        : "+d"(c0), "+d"(c1) : "d"(a), "d"(b));
  };
  quarter(c[0], c[1], a0, b0), quarter(c[2], c[3], a1, b0), quarter(c[0], c[1], a2, b1), quarter(c[2], c[3], a3, b1);
#endif
}

#else  // The same in software, for an emulator.

MW_INLINE float upper_bits(float x, u32 half) {
  u32 bits;
  __builtin_memcpy(&bits, &x, 4);
  bits = (bits + half) & 0xffffe000u;
  __builtin_memcpy(&x, &bits, 4);
  return x;
}

template <class T> MW_NOINLINE void mma(T (&c)[4], T a0, T a1, T a2, T a3, T b0, T b1) {
  __shared__ T all_a[32][16][8], all_b[32][8][8];
  const int warp = mw::thread_index() / 32, g = mw::thread_index() % 32 / 4, t = mw::thread_index() % 4;
  auto& a = all_a[warp];
  auto& b = all_b[warp];
  a[g][t] = a0, a[g + 8][t] = a1, a[g][t + 4] = a2, a[g + 8][t + 4] = a3, b[t][g] = b0, b[t + 4][g] = b1;
  __syncwarp();
  auto read = [](T x) { return sizeof(T) == 4 ? double(upper_bits(x, 0)) : double(x); };
  for (int i = 0; i < 4; ++i) {
    double sum = c[i];
    for (int k = 0; k < 8; ++k) sum += read(a[g + i / 2 * 8][k]) * read(b[k][2 * t + i % 2]);
    c[i] = T(sum);
  }
  __syncwarp();
}

#endif

template <class T> struct Operand;

// TF32 has 11 digits, so a float is the sum of two, and a product of floats takes three products.
template <> struct Operand<float> {
  float high, low;

  static MW_INLINE Operand of(float x) { return {upper_bits(x, 0), x - upper_bits(x, 0)}; }
  // For a number whose error would be the same in every row.
  static MW_INLINE Operand rounded(float x) {
    const float high = upper_bits(x, 0x1000);
    return {high, upper_bits(x - high, 0x1000)};
  }
};

template <> struct Operand<double> {
  double whole;

  static MW_INLINE Operand of(double x) { return {x}; }
  static MW_INLINE Operand rounded(double x) { return {x}; }
};

// The product is added to `large` and `small`, which may be the same. With EIGHT_ROWS, A has only
// its upper half, and each entry of the product is the sum of those in both halves.
template <bool EIGHT_ROWS>
MW_INLINE void multiply(float (&large)[4], float (&small)[4], const Operand<float> (&a)[4], Operand<float> b0, Operand<float> b1) {
  if constexpr (EIGHT_ROWS) {
    mma(large, a[0].high, a[0].low, a[2].high, a[2].low, b0.high, b1.high);
    mma(small, a[0].high, a[0].low, a[2].high, a[2].low, b0.low, b1.low);
    return;
  }
  mma(small, a[0].low, a[1].low, a[2].low, a[3].low, b0.high, b1.high);
  mma(large, a[0].high, a[1].high, a[2].high, a[3].high, b0.high, b1.high);
  mma(small, a[0].high, a[1].high, a[2].high, a[3].high, b0.low, b1.low);
}

template <bool EIGHT_ROWS>
MW_INLINE void multiply(double (&large)[4], double (&)[4], const Operand<double> (&a)[4], Operand<double> b0, Operand<double> b1) {
  mma(large, a[0].whole, EIGHT_ROWS ? 0.0 : a[1].whole, a[2].whole, EIGHT_ROWS ? 0.0 : a[3].whole, b0.whole, b1.whole);
}
