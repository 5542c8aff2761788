// Scalar mathematics under one set of names, for float and double, on both back ends.
#pragma once

#ifndef __CUDACC__
// glibc has vector forms of these since 2.22, but declares them only under -ffast-math. What counts is the
// version that the compiler targets: for conda's that is 2.17, whatever the machine has.
#include <features.h>
#if defined(__x86_64__) && defined(__GLIBC__) && !defined(__clang__)
#if __GLIBC_PREREQ(2, 22)
#define MW_VECTOR_FORM(name)                                       \
  extern "C" __attribute__((simd("notinbranch"))) double name(double) noexcept; \
  extern "C" __attribute__((simd("notinbranch"))) float name##f(float) noexcept;
MW_VECTOR_FORM(exp) MW_VECTOR_FORM(log) MW_VECTOR_FORM(sin) MW_VECTOR_FORM(cos)
#endif
#if __GLIBC_PREREQ(2, 35)
MW_VECTOR_FORM(log1p) MW_VECTOR_FORM(expm1) MW_VECTOR_FORM(tanh) MW_VECTOR_FORM(erf) MW_VECTOR_FORM(erfc)
#endif
#endif
#endif

namespace mw {

constexpr double PI = 3.141592653589793, LOG_2PI = 1.8378770664093453;
constexpr double LOG2_E = 1.4426950408889634, LN_2 = 0.6931471805599453;

#ifdef __CUDACC__
#define MW_LIBM(name) ::name
template <class T> MW_INLINE T infinity() { return T(__int_as_float(0x7f800000)); }
template <class T> MW_INLINE T not_a_number() { return T(__int_as_float(0x7fffffff)); }
#else
#define MW_LIBM(name) __builtin_##name
template <class T> MW_INLINE T infinity() { return T(__builtin_inf()); }
template <class T> MW_INLINE T not_a_number() { return T(__builtin_nan("")); }
#endif

#define MW_UNARY(name, libm)                                    \
  MW_INLINE float name(float x) { return MW_LIBM(libm##f)(x); } \
  MW_INLINE double name(double x) { return MW_LIBM(libm)(x); }
MW_UNARY(exp, exp) MW_UNARY(log, log) MW_UNARY(log1p, log1p) MW_UNARY(expm1, expm1)
MW_UNARY(sqrt, sqrt) MW_UNARY(sin, sin) MW_UNARY(cos, cos) MW_UNARY(tanh, tanh) MW_UNARY(atan, atan)
MW_UNARY(abs, fabs) MW_UNARY(floor, floor) MW_UNARY(lgamma, lgamma) MW_UNARY(erf, erf) MW_UNARY(erfc, erfc)
#undef MW_UNARY

MW_INLINE float pow(float x, float y) { return MW_LIBM(powf)(x, y); }
MW_INLINE double pow(double x, double y) { return MW_LIBM(pow)(x, y); }
MW_INLINE float fma(float x, float y, float z) { return MW_LIBM(fmaf)(x, y, z); }
MW_INLINE double fma(double x, double y, double z) { return MW_LIBM(fma)(x, y, z); }

// min and max leave the result open when an argument is NaN.
template <class T> MW_INLINE T min(T x, T y) { return x < y ? x : y; }
template <class T> MW_INLINE T max(T x, T y) { return x > y ? x : y; }
template <class T> MW_INLINE bool is_finite(T x) { return abs(x) < infinity<T>(); }

// The fast forms use the GPU's special-function unit for float: about 2 ulp (for fast_log, an
// absolute 4e-7 near 1), with subnormals flushed to zero. Everywhere else they are the exact forms.
template <class T> MW_INLINE T fast_exp(T x) { return exp(x); }
template <class T> MW_INLINE T fast_log(T x) { return log(x); }
template <class T> MW_INLINE T fast_sqrt(T x) { return sqrt(x); }
template <class T> MW_INLINE T fast_reciprocal(T x) { return T(1) / x; }

#ifdef __CUDACC__
#define MW_APPROXIMATE(instruction, x) \
  float y;                             \
  asm(instruction ".approx.ftz.f32 %0, %1;" : "=f"(y) : "f"(x))
MW_INLINE float fast_exp(float x) { MW_APPROXIMATE("ex2", x * float(LOG2_E)); return y; }
MW_INLINE float fast_log(float x) { MW_APPROXIMATE("lg2", x); return y * float(LN_2); }
MW_INLINE float fast_sqrt(float x) { MW_APPROXIMATE("sqrt", x); return y; }
MW_INLINE float fast_reciprocal(float x) { MW_APPROXIMATE("rcp", x); return y; }
#undef MW_APPROXIMATE
MW_INLINE float min(float x, float y) { return fminf(x, y); }
MW_INLINE float max(float x, float y) { return fmaxf(x, y); }
#endif

}  // namespace mw
