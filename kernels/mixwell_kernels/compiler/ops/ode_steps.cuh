// One step of each method, for a system's states and some columns of their slopes.
//
// Every array is indexed by constants, so a small system stays in registers.
#pragma once
#include "compiler/ops/special.cuh"

namespace ode {

enum class Method { EXPLICIT, IMPLICIT, SWITCHING };
struct Settings { double rtol, atol, max_step; int max_steps; };

// Over the states `i` and the columns `c`. A large system is left in loops, which compile quickly.
#define ODE_STATES(i) MW_UNROLL_BY(N <= 16 ? N : 1) for (int i = 0; i < N; ++i)
#define ODE_EACH(i, c) ODE_STATES(i) MW_UNROLL for (int c = 0; c < W; ++c)

// Copied to registers, if there are few.
template <class T, int COUNT, bool COPIED = (COUNT <= 32)> struct Numbers {
  T values[COUNT ? COUNT : 1];
  MW_INLINE Numbers(const real* from) {
    MW_UNROLL
    for (int k = 0; k < COUNT; ++k) values[k] = T(from[k]);
  }
  MW_INLINE T operator[](int k) const { return values[k]; }
};
template <class T, int COUNT> struct Numbers<T, COUNT, false> {
  const real* values;
  MW_INLINE Numbers(const real* from) : values(from) {}
  MW_INLINE T operator[](int k) const { return T(values[k]); }
};

// What one thread solves: a system, and its slopes in the free inputs from `first` on.
template <class Flow_> struct Task {
  using Flow = Flow_;
  using T = typename Flow::Number;
  static constexpr int N = Flow::STATES, W = 1 + Flow::COLUMNS;
  using State = T[N][W];

  Numbers<T, Flow::FREE> free;
  Numbers<T, Flow::FIXED> fixed;
  int first;
  T piece = 0;
  T rtol, atol;
  T units[W];  // of each column: a slope in a large input must be accurate for a change of that size

  MW_INLINE Task(const real* free_inputs, const real* fixed_inputs, int first)
      : free(free_inputs), fixed(fixed_inputs), first(first), rtol(T(Flow::settings().rtol)), atol(T(Flow::settings().atol)) {
    MW_UNROLL
    for (int c = 1; c < W; ++c)
      units[c] = mw::fast_reciprocal(mw::max(T(1), mw::abs(T(free_inputs[mw::min(first + c, Flow::FREE) - 1]))));
  }

  MW_INLINE void rates(T time, const State& y, State& out) const { Flow::rates(*this, first, time, piece, y, out); }

  // The mean square of `x` in units of the tolerance, in the worst column. NaN is kept. Float32 does for this.
  MW_INLINE float squared_norm(const State& x, const State& before, const State& after) const {
    float sums[W] = {};
    ODE_STATES(i) {
      const T allowed = atol + rtol * mw::max(mw::abs(before[i][0]), mw::abs(after[i][0]));
      MW_UNROLL
      for (int c = 0; c < W; ++c) {
        const T own = c ? allowed * units[c] + rtol * mw::max(mw::abs(before[i][c]), mw::abs(after[i][c])) : allowed;
        const float ratio = float(x[i][c]) * mw::fast_reciprocal(float(own) + 1e-37f);
        sums[c] += ratio * ratio;
      }
    }
    MW_UNROLL
    for (int c = 1; c < W; ++c) sums[0] = mw::larger(sums[0], sums[c]);
    return sums[0] * (1.f / N);
  }
};

// The pair of orders 5 and 4 of Dormand and Prince (1980), with Shampine's interpolant of order 4.
template <class Task> struct DormandPrince {
  using T = typename Task::T;
  using State = typename Task::State;
  static constexpr int N = Task::N, W = Task::W, ERROR_ORDER = 5;
  static constexpr bool INTERPOLATES = true;

  State end, end_rates;
  State bend;  // the interpolant's highest coefficient, over the step

  // Returns the squared norm of the error. `k1` is the rates at `y`.
  MW_INLINE float step(const Task& task, T t, T h, const State& y, const State& k1) {
    State z, k2, k3, k4, k5, k6;
    // Each stage's latest rates come last, so that only one operation waits for them.
    ODE_EACH(i, c) z[i][c] = y[i][c] + h * T(1. / 5) * k1[i][c];
    task.rates(t + T(1. / 5) * h, z, k2);
    ODE_EACH(i, c) z[i][c] = y[i][c] + h * T(3. / 40) * k1[i][c] + h * T(9. / 40) * k2[i][c];
    task.rates(t + T(3. / 10) * h, z, k3);
    ODE_EACH(i, c) z[i][c] = y[i][c] + h * (T(44. / 45) * k1[i][c] - T(56. / 15) * k2[i][c] + T(32. / 9) * k3[i][c]);
    task.rates(t + T(4. / 5) * h, z, k4);
    ODE_EACH(i, c)
      z[i][c] = y[i][c] + h * (T(19372. / 6561) * k1[i][c] - T(25360. / 2187) * k2[i][c] + T(64448. / 6561) * k3[i][c] - T(212. / 729) * k4[i][c]);
    task.rates(t + T(8. / 9) * h, z, k5);
    ODE_EACH(i, c)
      z[i][c] = y[i][c] + h * (T(9017. / 3168) * k1[i][c] - T(355. / 33) * k2[i][c] + T(46732. / 5247) * k3[i][c] +
                               T(49. / 176) * k4[i][c] - T(5103. / 18656) * k5[i][c]);
    task.rates(t + h, z, k6);
    ODE_EACH(i, c)
      end[i][c] = y[i][c] + h * (T(35. / 384) * k1[i][c] + T(500. / 1113) * k3[i][c] + T(125. / 192) * k4[i][c] -
                                 T(2187. / 6784) * k5[i][c] + T(11. / 84) * k6[i][c]);
    task.rates(t + h, end, end_rates);
    ODE_EACH(i, c) {
      z[i][c] = h * (T(71. / 57600) * k1[i][c] - T(71. / 16695) * k3[i][c] + T(71. / 1920) * k4[i][c] -
                     T(17253. / 339200) * k5[i][c] + T(22. / 525) * k6[i][c] - T(1. / 40) * end_rates[i][c]);
      bend[i][c] = T(-12715105075. / 11282082432) * k1[i][c] + T(87487479700. / 32700410799) * k3[i][c] -
                   T(10690763975. / 1880347072) * k4[i][c] + T(701980252875. / 199316789632) * k5[i][c] -
                   T(1453857185. / 822651844) * k6[i][c] + T(69997945. / 29380423) * end_rates[i][c];
    }
    return task.squared_norm(z, y, end);
  }

  // At a share `s` of the last step.
  MW_INLINE void interpolate(T s, T h, const State& y, const State& k1, State& out) const {
    const T r = 1 - s, of_change = s * s * (3 - 2 * s), of_first = h * s * r * r, of_last = -h * s * s * r;
    ODE_EACH(i, c)
      out[i][c] = y[i][c] + (of_change * (end[i][c] - y[i][c]) + of_first * k1[i][c] + of_last * end_rates[i][c] + of_first * s * bend[i][c]);
  }
};

// The L-stable, diagonally implicit pair of orders 4 and 3 in ARK4(3)6L[2]SA (Kennedy and Carpenter 2003).
//
// Newton's method corrects the states and their slopes together, with one matrix, so it needs no second derivatives.
template <class Task> struct Esdirk {
  using T = typename Task::T;
  using State = typename Task::State;
  static constexpr int N = Task::N, W = Task::W, ERROR_ORDER = 4;
  static constexpr bool INTERPOLATES = false;
  static constexpr int MAX_ITERATIONS = 8;
  static constexpr float CONVERGED = 0.01f, NOT_CONVERGED = 1e4f;  // squared norms

  State end, end_rates;

  MW_INLINE float step(const Task& task, T t, T h, const State& y, const State& k1) {
    State z, k2, k3, k4, k5;
    diagonal = h / 4, per_diagonal = 4 / h, converged = true;
    invert(task, t, y);
    ODE_EACH(i, c) z[i][c] = y[i][c] + diagonal * k1[i][c];
    stage(task, t + h / 2, y, z, k1, k2);
    ODE_EACH(i, c) z[i][c] = y[i][c] + h * (T(8611. / 62500) * k1[i][c] - T(1743. / 31250) * k2[i][c]);
    stage(task, t + T(83. / 250) * h, y, z, k2, k3);
    ODE_EACH(i, c)
      z[i][c] = y[i][c] + h * (T(5012029. / 34652500) * k1[i][c] - T(654441. / 2922500) * k2[i][c] + T(174375. / 388108) * k3[i][c]);
    stage(task, t + T(31. / 50) * h, y, z, k2, k4);
    ODE_EACH(i, c)
      z[i][c] = y[i][c] + h * (T(15267082809. / 155376265600) * k1[i][c] - T(71443401. / 120774400) * k2[i][c] +
                               T(730878875. / 902184768) * k3[i][c] + T(2285395. / 8070912) * k4[i][c]);
    stage(task, t + T(17. / 20) * h, y, z, k4, k5);
    constexpr double B1 = 82889. / 524892, B3 = 15625. / 83664, B4 = 69875. / 102672, B5 = -2260. / 8211;
    ODE_EACH(i, c) z[i][c] = y[i][c] + h * (T(B1) * k1[i][c] + T(B3) * k3[i][c] + T(B4) * k4[i][c] + T(B5) * k5[i][c]);
    stage(task, t + h, y, z, k5, end_rates);
    if (!converged) return NOT_CONVERGED;
    ODE_EACH(i, c)
      z[i][c] = h * (T(B1 - 4586570599. / 29645900160) * k1[i][c] + T(B3 - 178811875. / 945068544) * k3[i][c] +
                     T(B4 - 814220225. / 1159782912) * k4[i][c] + T(B5 + 3700637. / 11593932) * k5[i][c] +
                     T(0.25 - 61727. / 225920) * end_rates[i][c]);
    times_inverse(z, k2);  // otherwise the estimate would be far too large in components that decay at once
    return task.squared_norm(k2, y, end);
  }

 private:
  T inverse[N][N];  // of the identity less `diagonal` times the Jacobian
  T diagonal, per_diagonal;
  bool converged;

#define ODE_MATRIX(i) MW_UNROLL_BY(N <= 6 ? N : 1) for (int i = 0; i < N; ++i)

  // Gauss-Jordan elimination. Pivots come up by exchanges of rows, which need no index that varies.
  MW_INLINE void invert(const Task& task, T t, const State& y) {
    T directions[N][1 + N], a[N][1 + N];
    ODE_MATRIX(i) {
      directions[i][0] = y[i][0];
      ODE_MATRIX(j) directions[i][1 + j] = inverse[i][j] = T(i == j);
    }
    Task::Flow::rates(task, Task::Flow::FREE, t, task.piece, directions, a);
    // An infinite slope, as of a root at zero, would stop every iteration.
    ODE_MATRIX(i) ODE_MATRIX(j) a[i][j] = T(i == j) - (mw::is_finite(a[i][1 + j]) ? diagonal * a[i][1 + j] : T(0));
    ODE_MATRIX(k) {
      ODE_MATRIX(i) {
        if (i > k && mw::abs(a[i][k]) > mw::abs(a[k][k])) ODE_MATRIX(j) exchange(a[i][j], a[k][j]), exchange(inverse[i][j], inverse[k][j]);
      }
      const T scale = 1 / a[k][k];
      ODE_MATRIX(j) a[k][j] *= scale, inverse[k][j] *= scale;
      ODE_MATRIX(i) {
        const T factor = a[i][k];
        if (i != k) ODE_MATRIX(j) a[i][j] -= factor * a[k][j], inverse[i][j] -= factor * inverse[k][j];
      }
    }
  }

  static MW_INLINE void exchange(T& x, T& y) {
    const T held = x;
    x = y, y = held;
  }

  MW_INLINE void times_inverse(const State& x, State& out) const {
    ODE_EACH(i, c) out[i][c] = 0;
    ODE_MATRIX(j) ODE_EACH(i, c) out[i][c] += inverse[i][j] * x[j][c];
  }

  // Solves end = known + diagonal * rates(end), from a guess of those rates.
  MW_INLINE void stage(const Task& task, T t, const State& y, const State& known, const State& guess, State& rates) {
    ODE_EACH(i, c) end[i][c] = known[i][c] + diagonal * guess[i][c];
    MW_UNROLL_BY(1)
    for (int iteration = 1; converged; ++iteration) {
      State residual, change;
      task.rates(t, end, residual);
      ODE_EACH(i, c) residual[i][c] = known[i][c] - end[i][c] + diagonal * residual[i][c];
      times_inverse(residual, change);
      ODE_EACH(i, c) end[i][c] += change[i][c];
      const float size = task.squared_norm(change, y, end);
      if (size <= CONVERGED) break;
      converged = iteration < MAX_ITERATIONS && size == size;
    }
    ODE_EACH(i, c) rates[i][c] = (end[i][c] - known[i][c]) * per_diagonal;
  }
};

}  // namespace ode
