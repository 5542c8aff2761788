"""Python's views of C++ structs and enums have the same members, in the same order."""

import re

import pytest

from mixwell_kernels.gaussians.parameters import COVARIANCE_TYPES
from mixwell_kernels.mcmc import state
from mixwell_kernels.mixture import columns, layout, starts
from mixwell_kernels.runtime.program import read_source
from mixwell_kernels.runtime.signature import struct_fields


def names(members):
    return [member.name.lower() for member in members]


@pytest.mark.parametrize(
    ("path", "name", "described"),
    [
        ("mixture/layout.cuh", "CovarianceType", COVARIANCE_TYPES),
        ("mixture/layout.cuh", "Status", names(layout.Status)),
        ("mixture/layout.cuh", "Control", names(layout.Control)),
        ("mixture/layout.cuh", "Chunk", layout.Chunk._fields),
        ("mixture/starts.cu", "Extent", columns.Extent._fields),
        ("mixture/starts.cu", "Start", starts.Start._fields),
        ("mcmc/step_size.cuh", "StepSizeTuner", state.TUNER_FIELDS),
    ],
)
def test_members_agree(path, name, described):
    source = re.sub(r"//.*", "", read_source(path))
    body = re.search(rf"(?:struct|enum) {name}\b[^{{]*{{(.*?)(MW_INLINE|}};)", source, re.DOTALL)[1]
    declared = re.findall(r"(\w+)\s*(?:[,;]|$)", body.strip())
    assert list(map(str.lower, declared)) == list(described)


def test_a_struct_has_the_fields_of_its_bases_first():
    source = "struct A { i64 a; }; struct B { const real* b; }; struct C : B, A { double c; };"
    assert struct_fields(source, "C") == [("real", True, "b"), ("i64", False, "a"), ("double", False, "c")]
