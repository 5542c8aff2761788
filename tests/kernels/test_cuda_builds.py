"""Every CUDA source compiles for each supported architecture. No GPU is needed."""

import pytest

from mixwell_kernels.runtime import nvrtc
from mixwell_kernels.runtime.program import SOURCE_ROOT

PROGRAMS = []


@pytest.mark.parametrize("architecture", ["sm_80", "sm_90"])
@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.source)
def test_program_compiles(program, architecture):
    assert nvrtc.compile_cubin(program, architecture).startswith(b"\x7fELF")


def test_every_cuda_source_is_listed():
    sources = {str(path.relative_to(SOURCE_ROOT)) for path in SOURCE_ROOT.rglob("*.cu")}
    assert sources == {program.source for program in PROGRAMS}
