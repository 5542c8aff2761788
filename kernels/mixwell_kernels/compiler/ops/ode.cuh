// Adaptive solvers of differential equations. ode_code.py writes each system as a `Flow`.
//
// A thread takes one system and a few columns of its slopes, and solves for the states beside them. That repeats
// arithmetic that idle lanes do for free, and in return a solve has no shuffle and no barrier. Accepted and
// rejected steps run the same instructions, so the lanes of a warp stay together until the first of them ends.
#pragma once
#include "compiler/ops/distribution_functions.cuh"
#include "compiler/ops/ode_steps.cuh"

namespace ode {

constexpr int MAX_REJECTIONS = 40;  // in a row, each of which may shrink the step five times
constexpr int STEPS_BETWEEN_FORECASTS = 256;
constexpr int NO_LIMIT = 0x7fffffff;

// What a density's solvers share with the host. `Tables.solver_record` lays it out.
struct Record {
  int failures;
  int step_limit;  // 0 leaves each solver its own
};

// `Operand` in scalars.py, with a row for each system.
struct Rows {
  const real* start;
  int matrix, row, column;
  MW_INLINE const real* operator[](int system) const { return start + system * row; }
};

// One system's place in an array of (columns, states, times, systems).
struct Output {
  real* start;
  int length, systems;
  MW_INLINE real& operator()(int column, int state, int states, int time) const {
    return start[((column * states + state) * length + time) * systems];
  }
};

// The task of the first columns writes the values as well, and with WITH_RATES their rates, after all slopes.
template <bool WITH_RATES, class Task>
MW_INLINE void write(const Task& task, const Output& out, int at, double time, const typename Task::State& y) {
  using T = typename Task::T;
  constexpr int N = Task::N, W = Task::W, FREE = Task::Flow::FREE;
  MW_UNROLL
  for (int c = 0; c < W; ++c)
    if (c ? task.first + c <= FREE : task.first == 0) ODE_STATES(i) out(task.first + c, i, N, at) = real(y[i][c]);
  if constexpr (WITH_RATES) {
    T values[N][1], rates[N][1];
    ODE_STATES(i) values[i][0] = y[i][0];
    Task::Flow::rates(task, 0, T(time), task.piece, values, rates);
    ODE_STATES(i) if (task.first == 0) out(1 + FREE, i, N, at) = real(rates[i][0]);
  }
}

// The step over which the error should reach the tolerance, if the states change on one scale of time.
template <int ERROR_ORDER, class Task>
MW_INLINE double first_step(const Task& task, const typename Task::State& y, const typename Task::State& rates, double span) {
  const float size = 1 + task.squared_norm(y, y, y), speed = task.squared_norm(rates, y, y);
  const float step = 0.5f * mw::fast_exp(0.5f * ((1 - 1.f / ERROR_ORDER) * mw::fast_log(size) - mw::fast_log(speed)));
  return mw::min(mw::max(double(step), 1e-10 * span), 0.1 * span);
}

// Returns how many times it has written, which is fewer than all if it fails. With FORECASTS it gives up as soon
// as its pace would pass the step limit. Time is kept in double, so that a short step is never lost beside it.
//
// It is not inlined, so that the sampler's registers are free for it, and so that it compiles once.
template <template <class> class Stepper, class Flow, bool WITH_RATES, bool FORECASTS = false>
MW_NOINLINE int integrate(const real* free, const real* fixed, const real* times, int first, Output out, int limit) {
  using Own = Task<Flow>;
  using T = typename Own::T;
  using State = typename Own::State;
  constexpr int N = Own::N, W = Own::W, ORDER = Stepper<Own>::ERROR_ORDER;
  // A flow that reads the time may do anything between two stages, so it is at least looked at for each output.
  constexpr bool STOPS_AT_TIMES = Flow::READS_TIME || !Stepper<Own>::INTERPOLATES;
  const Settings settings = Flow::settings();
  const int length = out.length, max_steps = mw::min(settings.max_steps, limit) + (STOPS_AT_TIMES ? length : 0);
  const double end = times[length - 1];
  const T longest = T(settings.max_step);
  Own task(free, fixed, first);
  Stepper<Own> stepper;
  State y, rates = {};
  Flow::start(task, first, T(0), T(0), rates, y);
  T boundary[1][W] = {}, h = 0;  // the last break and its slopes; the next step
  double t = 0, wanted = times[0];
  real coming = times[mw::min(1, length - 1)];  // read one ahead, so that no step waits for memory
  int written = 0, steps = 0, rejections = 0;
  bool going = wanted >= 0 && wanted <= end && mw::is_finite(end);

  // False once all is written, or if the times are out of order.
  auto take_next_time = [&] {
    const double last = wanted;
    wanted = coming, coming = times[mw::min(++written + 1, length - 1)];
    return (written < length) & (wanted >= last) & (wanted <= end);
  };

  do {  // over the pieces
    double piece_end = end;
    State before;
    T moved[W];
    if constexpr (Flow::BREAKS) {
      ODE_EACH(i, c) before[i][c] = rates[i][c], moved[c] = boundary[0][c];
      Flow::next_break(task, first, boundary[0][0], T(0), y, boundary);
      piece_end = mw::min(double(boundary[0][0]), end);
      task.piece = T(0.5 * (t + piece_end));
    }
    task.rates(T(t), y, rates);
    if constexpr (Flow::MOVING_BREAKS) {
      // A later break leaves the old rates in force for longer.
      if (t > 0) ODE_EACH(i, c) y[i][c] += c ? (before[i][0] - rates[i][0]) * moved[c] : T(0);
      task.rates(T(t), y, rates);
    }
    if (t == 0) {
      h = T(first_step<ORDER>(task, y, rates, end));
      MW_UNROLL_BY(1)
      for (; going && wanted == 0; going = take_next_time()) write<WITH_RATES>(task, out, written, 0, y);
    }

    // The loop has one exit, so that lanes which part to write an output meet again before the next step.
    MW_UNROLL_BY(1)
    while (going & (t < piece_end)) {
      const double stop = STOPS_AT_TIMES ? mw::min(wanted, piece_end) : piece_end;
      const T left = T(stop - t);
      h = mw::min(h, longest);
      const bool arrives = T(1.01) * h >= left;
      const T step = arrives ? left : h;
      const double after = arrives ? stop : t + double(step);
      const float error = stepper.step(task, T(t), step, y, rates);
      const float ideal = 0.9f * mw::fast_exp(-0.5f / ORDER * mw::fast_log(error + 1e-20f));
      const T factor = T(ideal > 0.2f ? mw::min(ideal, rejections ? 1.f : 10.f) : 0.2f);  // an error of NaN shrinks it
      h = arrives && factor >= 1 ? mw::max(h, step * factor) : step * factor;
      const bool accepted = error <= 1;
      rejections = accepted ? 0 : rejections + 1;
      going = (after > t) & (rejections <= MAX_REJECTIONS);
      MW_UNROLL_BY(1)
      while (going & accepted & (wanted <= after)) {
        if constexpr (STOPS_AT_TIMES) {
          write<WITH_RATES>(task, out, written, wanted, stepper.end);
        } else {
          State between;
          stepper.interpolate(T(wanted - t) * mw::fast_reciprocal(step), step, y, rates, between);
          write<WITH_RATES>(task, out, written, wanted, between);
        }
        going = take_next_time();
      }
      if (accepted) {
        t = after;
        ODE_EACH(i, c) y[i][c] = stepper.end[i][c], rates[i][c] = stepper.end_rates[i][c];
      }
      going &= ++steps < max_steps;
      if (FORECASTS && steps % STEPS_BETWEEN_FORECASTS == 0) going &= steps * end <= max_steps * t;
    }
  } while (Flow::BREAKS && going && t < end);
  return written;
}

template <class Flow> constexpr int TASKS_FOR_EACH_SYSTEM = Flow::COLUMNS ? (Flow::FREE + Flow::COLUMNS - 1) / (Flow::COLUMNS ? Flow::COLUMNS : 1) : 1;

// Whether it succeeds. What it does not reach is NaN, and with `skip` that is all. `limit` lowers the step limit.
template <class Flow, bool WITH_RATES>
MW_INLINE bool solve(const real* free, const real* fixed, const real* times, int first, const Output& out, bool skip,
                     int limit = NO_LIMIT) {
  constexpr Method METHOD = Flow::METHOD;
  int written = 0;
  if constexpr (METHOD != Method::IMPLICIT) {
    if (!skip) written = integrate<DormandPrince, Flow, WITH_RATES, METHOD == Method::SWITCHING>(free, fixed, times, first, out, limit);
  }
  if constexpr (METHOD != Method::EXPLICIT) {
    if (!skip && written < out.length) written = integrate<Esdirk, Flow, WITH_RATES>(free, fixed, times, first, out, limit);
  }
  const int last = mw::min(first + Flow::COLUMNS, Flow::FREE);
  MW_UNROLL_BY(1)
  for (int k = written * Flow::STATES; k < out.length * Flow::STATES; ++k) {
    const int at = k / Flow::STATES, i = k % Flow::STATES;
    MW_UNROLL_BY(1)
    for (int column = first + (first > 0); column <= last; ++column) out(column, i, Flow::STATES, at) = mw::not_a_number<real>();
    if (WITH_RATES && first == 0) out(1 + Flow::FREE, i, Flow::STATES, at) = mw::not_a_number<real>();
  }
  return written == out.length;
}

// For a density. One failure makes it zero, so a member that has met one solves no more.
template <class Flow, class Team>
MW_INLINE void solve_in_team(real* out, Rows times, Rows free, Rows fixed, int systems, int length, Record* record) {
  constexpr int TASKS = TASKS_FOR_EACH_SYSTEM<Flow>;
  const int limit = record->step_limit ? record->step_limit : NO_LIMIT;
  int failed = 0;
  MW_UNROLL_BY(1)
  for (int task = Team::lane(); task < systems * TASKS; task += Team::size) {
    const int system = task / TASKS, first = task % TASKS * Flow::COLUMNS;
    failed = !solve<Flow, Flow::MOVING_TIMES>(free[system], fixed[system], times[system], first, {out + system, length, systems}, failed, limit);
  }
  Team::sync();
  if (Team::sum(failed) && Team::lane() == 0) {
    Output{out, length, systems}(0, 0, Flow::STATES, length - 1) = mw::not_a_number<real>();  // even if only slopes failed
#if MW_GPU
    atomicAdd(&record->failures, 1);
#else
    __atomic_fetch_add(&record->failures, 1, __ATOMIC_RELAXED);
#endif
  }
}

}  // namespace ode
