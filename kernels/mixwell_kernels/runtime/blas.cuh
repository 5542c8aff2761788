// BLAS and LAPACK for CPU kernels, in the program's `real`. The loader fills in the addresses; see blas.py.
#pragma once

namespace mw {
enum class Blas { gemm, gemv, trmm, potrf, trtri, lauum, getrf, getri, syevd, COUNT };
}

extern "C" {
__attribute__((visibility("default"), used)) void* mw_blas[int(mw::Blas::COUNT)][2];
}

namespace mw {
// Fortran takes every argument by its address.
template <class T> MW_INLINE const void* fortran_argument(T* const& pointer) { return pointer; }
template <class T> MW_INLINE const void* fortran_argument(const T& value) { return &value; }

template <class... Arguments> MW_INLINE void blas(Blas routine, Arguments... arguments) {
  using Function = void (*)(decltype(fortran_argument(arguments))...);
  reinterpret_cast<Function>(mw_blas[int(routine)][sizeof(real) == 8])(fortran_argument(arguments)...);
}
}  // namespace mw
