// A Vector in device memory, for samplers that stop between launches. See vector.cuh.
//
// It is a handle: assignment copies the values, but a copy of the handle shares them. Use copy().
#pragma once

struct Vector {
  static constexpr int SPARES = 3, SIZE = OWNED * TEAM;
  real *values, *spares;  // this member's first

  Vector() = default;
  Vector(const Vector&) = default;
  MW_INLINE void move_to(real* memory, real* spare_memory) { values = memory + Team::lane(), spares = spare_memory + Team::lane(); }
  static MW_INLINE Vector at(real* memory) {
    Vector vector;
    vector.move_to(memory, memory);
    return vector;
  }

  MW_INLINE real& operator[](int r) const { return values[r * TEAM]; }
  static MW_INLINE int coordinate(int r) { return r * TEAM + Team::lane(); }
  static MW_INLINE bool exists(int r) { return DIM % TEAM == 0 || r + 1 < OWNED || coordinate(r) < DIM; }

  MW_INLINE void operator=(const Vector& other) { assign([&](int r) { return other[r]; }); }
  MW_INLINE void add(real factor, const Vector& other) { assign([&](int r) { return (*this)[r] + factor * other[r]; }); }
  MW_INLINE void load(const real* from) { assign([&](int r) { return exists(r) ? from[coordinate(r)] : real(0); }); }
  MW_INLINE void store(real* to) const {
    in_batches([&](int r) { return (*this)[r]; }, [&](int r, real value) { if (exists(r)) to[coordinate(r)] = value; });
  }

  MW_INLINE Vector copy(int spare) const {
    Vector result(*this);
    result.values = spares + spare * SIZE;
    result = *this;
    return result;
  }

  // A float would round the kinetic energy of many coordinates too coarsely.
  MW_INLINE double squared_norm() const {
    real sum = 0;
    MW_SIMD(reduction(+ : sum))
    FOR_OWNED(r) sum += (*this)[r] * (*this)[r];
    return Team::sum(double(sum));
  }

 private:
  // A batch's loads are all under way before its first store, which could overlap them for all the compiler knows.
  template <class Read, class Write> static MW_INLINE void in_batches(Read read, Write write) {
    constexpr int COUNT = (OWNED + 9) / 10, BATCH = MW_GPU ? (OWNED + COUNT - 1) / COUNT : 1;
    MW_UNROLL_BY(1)
    for (int first = 0; first < OWNED; first += BATCH) {
      real held[BATCH];
      MW_UNROLL
      for (int i = 0; i < BATCH; ++i) held[i] = OWNED % BATCH == 0 || first + i < OWNED ? read(first + i) : real(0);
      MW_UNROLL
      for (int i = 0; i < BATCH; ++i)
        if (OWNED % BATCH == 0 || first + i < OWNED) write(first + i, held[i]);
    }
  }

  template <class Read> MW_INLINE void assign(Read read) { in_batches(read, [&](int r, real value) { (*this)[r] = value; }); }
};
