// HMC transitions with a diagonal metric and one step size, keeping nothing but the last position.
//
// All chains take the same steps, so this is straight-line code. With a cheap density it needs half
// the instructions of the state machine in drivers/fused.cu, which is what lets it keep up with memory.
#include "density/fused/arguments.cuh"
#include "mcmc/samplers/transition.cuh"

struct HmcArgs : DensityArgs {
  const real* start;  // (chains, DIM)
  real* end;          // (chains, DIM)
  bool* accepted;     // (chains), of the last transition
  i64 chains;
  u64 seed;
  i64 first_iteration;
  i64 iterations;
  i64 num_steps;
  double step_size;
  const real* scales;    // (DIM): square roots of the inverse mass
  const real* momenta;   // (iterations, chains, DIM), in place of drawing them
  const real* uniforms;  // (iterations, chains), likewise
};

// `strides` is the step size times the scales. Returns the error in energy.
MW_INLINE real leapfrog(Density& density, const Vector& strides, int steps, Vector& position, Vector& momentum) {
  Vector gradient;
  const double before = density.evaluate(position, gradient, true);
  const real kinetic = momentum.squared_norm();
  FOR_OWNED(r) {
    momentum[r] += real(0.5) * strides[r] * gradient[r];
    position[r] += strides[r] * momentum[r];
  }
  MW_UNROLL_BY(1)
  for (int step = 1; step < steps; ++step) {
    density.evaluate(position, gradient, false);
    FOR_OWNED(r) {
      momentum[r] += strides[r] * gradient[r];
      position[r] += strides[r] * momentum[r];
    }
  }
  const double after = density.evaluate(position, gradient, true);
  FOR_OWNED(r) momentum[r] += real(0.5) * strides[r] * gradient[r];
  return real(before - after) + real(0.5) * (momentum.squared_norm() - kinetic);
}

MW_KERNEL(hmc, HmcArgs, BLOCK) {
  Density density = team_density(a);
  Vector strides;
  strides.load(a.scales);
  FOR_OWNED(r) strides[r] *= real(a.step_size);

  // Teams past the last chain repeat it, so that a whole warp stays in step.
  for (i64 first = mw::block_index() * (BLOCK / TEAM); first < a.chains; first += Team::count()) {
    const i64 wanted = first + Team::index_in_block(), chain = mw::min(wanted, a.chains - 1);
    Vector position;
    position.load(a.start + chain * DIM);
    bool accepted = false;
    MW_UNROLL_BY(1)
    for (int done = 0; done < int(a.iterations); ++done) {
      const u32 iteration = u32(a.first_iteration + done);
      const i64 row = done * a.chains + chain;
      Vector momentum;
      if (a.momenta) momentum.load(a.momenta + row * DIM);
      else draw_momentum(momentum, {a.seed, mw::Purpose::momentum, u64(chain), iteration});
      Uniforms uniforms{{a.seed, mw::Purpose::transition, u64(chain), iteration}, {}, 0};
      const real threshold = a.uniforms ? a.uniforms[row] : uniforms.next();
      Vector proposal = position;
      accepted = threshold < acceptance(leapfrog(density, strides, int(a.num_steps), proposal, momentum));
      FOR_OWNED(r) position[r] = accepted ? proposal[r] : position[r];
    }
    if (wanted < a.chains) {
      position.store(a.end + chain * DIM);
      if (Team::lane() == 0) a.accepted[chain] = accepted;
    }
  }
}
