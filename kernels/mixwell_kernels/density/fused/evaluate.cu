// The log density and its gradient at given points, one team to a point.
#include "density/fused/arguments.cuh"

struct EvaluateArgs : DensityArgs {
  const real* positions;  // (points, DIM)
  double* values;         // (points)
  real* gradients;        // (points, DIM)
  i64 points;
};

MW_KERNEL(evaluate, EvaluateArgs, BLOCK) {
  for (i64 point = Team::index(); point < a.points; point += Team::count()) {
    Density density = team_density(a, SETS ? point / a.set_size : 0);
    Vector position, gradient;
    position.load(a.positions + point * DIM);
    double value = density.evaluate(position, gradient, true);
    gradient.store(a.gradients + point * DIM);
    if (Team::lane() == 0) a.values[point] = value;
  }
}
