import pytest
import torch
from scipy import stats

from mixwell_kernels.runtime import Program, backend_for

RANDOM = """
#include "runtime/philox.cuh"
struct DrawArgs { real* normals; real* uniforms; i64* known; u64 seed; };
MW_KERNEL(draw, DrawArgs, 1) {
  i64 row = mw::block_index();
  real normals[4], uniforms[4];
  mw::Random random{a.seed, mw::Purpose::momentum, u64(row), 7};
  random.normals(0, normals);
  random.uniforms(1, uniforms);
  mw::Bits known = mw::philox({{0x243f6a88, 0x85a308d3, 0x13198a2e, 0x03707344}}, 0x299f31d0a4093822ull);
  for (int i = 0; i < 4; ++i) {
    a.normals[row * 4 + i] = normals[i], a.uniforms[row * 4 + i] = uniforms[i];
    if (row == 0) a.known[i] = known.word[i];
  }
}
"""
REDUCE = """
#include "runtime/team.cuh"
struct ReduceArgs { const float* x; float* sums; float* maxima; };
MW_KERNEL(reduce, ReduceArgs, 128) {
  using Team = mw::Team<TEAM>;
  i64 i = Team::index() * TEAM + Team::lane();
  a.sums[i] = Team::sum(a.x[i] * 0.3f);
  a.maxima[i] = Team::maximum(a.x[i]);
}
"""


def test_philox_matches_its_published_vector_and_its_distributions(real_device, dtype):
    kernel = backend_for(real_device).kernel(Program.of("runtime/math.cuh", RANDOM, real=dtype), "draw")
    normals, uniforms = torch.empty(2, 50_000, 4, dtype=dtype, device=real_device)
    known = torch.empty(4, dtype=torch.int64, device=real_device)
    kernel(50_000, 1, normals=normals, uniforms=uniforms, known=known, seed=2**63 + 5)
    assert known.tolist() == [0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1]  # Random123's digits of pi
    assert stats.kstest(normals.cpu().flatten(), "norm").pvalue > 1e-3
    assert stats.kstest(uniforms.cpu().flatten(), "uniform").pvalue > 1e-3
    correlations = torch.corrcoef(torch.cat([normals, uniforms], 1).T).cpu() - torch.eye(8)
    assert correlations.abs().max() < 4.5 / 50_000**0.5


@pytest.mark.parametrize("size", [1, 8, 32, 128])
def test_every_member_of_a_team_gets_the_same_reduction(device, size):
    backend = backend_for(device)
    team, threads = (size, 128) if backend.gpu else (1, 1)
    x = torch.randn(384 // team, team, generator=torch.Generator().manual_seed(0)).to(device)
    sums, maxima = torch.empty_like(x), torch.empty_like(x)
    kernel = backend.kernel(Program.of("runtime/math.cuh", REDUCE, TEAM=team), "reduce")
    kernel(384 // threads, threads, x=x, sums=sums, maxima=maxima)
    assert (sums == sums[:, :1]).all()
    torch.testing.assert_close(sums[:, 0], 0.3 * x.sum(1))
    assert (maxima == x.amax(1, keepdim=True)).all()
