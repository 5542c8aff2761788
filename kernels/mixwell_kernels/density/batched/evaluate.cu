// The log density and its gradient at given points: one launch before the rows, and one after.
#include "density/batched/gradient.cuh"

struct EvaluateArgs : ArenaArgs {
  const real* positions;  // (points, DIM) before the rows, and null after them
  double* values;         // (points)
  real* gradients;        // (points, DIM)
};

IN_CLUSTERS(evaluate, EvaluateArgs)
MW_KERNEL(evaluate, EvaluateArgs, THREADS, RESIDENT) {
  const i64 point = chain_index();
  real* arena = a.arenas + point * a.arena_size;
  if (a.positions) {
    Vector::at(arena).load(a.positions + point * DIM);
    write_row_inputs(a, arena);
    return;
  }
  const double value = finish_gradient(a, arena);
  Vector::at(arena + PADDED).store(a.gradients + point * DIM);
  if (Team::lane() == 0) a.values[point] = value;
}
