"""The generated code that a chain runs before and after the rows. See gradient.cuh."""

import functools
import operator
import re
from dataclasses import dataclass

import numpy as np

from mixwell_kernels.compiler import Node, Op, emit, gradients, instructions, schedule
from mixwell_kernels.compiler.codegen.emit import Source
from mixwell_kernels.compiler.codegen.schedule import is_stepwise
from mixwell_kernels.compiler.lowering.lower import lower_in_place
from mixwell_kernels.density.batched.row_function import RowFunction, Setting, Shared, TooLongError
from mixwell_kernels.density.batched.scalar_code import HEADER, statements
from mixwell_kernels.density.batched.split import Split, inputs_of
from mixwell_kernels.runtime import round_up
from mixwell_kernels.runtime.loaded import Loaded, LoadedWriter

_MAX_EXACT_NODES = 60


aligned = functools.partial(round_up, multiple=32)


@dataclass(frozen=True)
class ChainCode:
    team: int
    text: str
    loaded: Loaded
    before: Source  # computes the rows' inputs from the position
    after: Source  # finishes the value and the gradient from the rows' sums
    settings: list[float]  # data that `rounding` reads
    instructions: float  # of one member, roughly
    stepwise: bool  # has a scan or a routine
    padded: int  # reals in a vector
    inputs_at: int  # offsets in a chain's scratch memory, which starts with its position and gradient
    adjoints_at: int
    scratch: int  # reals for each chain


def chain_code(split: Split, team: int, gpu: bool) -> ChainCode:
    model, graph = split.model, split.model.graph
    padded = graph.dim + -graph.dim % team
    inputs_at = aligned(2 * padded)
    adjoints_at = inputs_at + aligned(split.inputs)
    inputs: list[tuple[Node, int]] = []  # each with its offset in scratch memory
    linear = [split.rest]  # has the gradient of the whole, when the adjoints are the rows'
    for likelihood in split.likelihoods:
        for source, place in zip(likelihood.varying, split.places(likelihood), strict=True):
            inputs.append((source.node, inputs_at + place))
            adjoint = graph.node(Op.PARAMETER, (), (adjoints_at + place,), source.node.shape)
            term = source.node * adjoint
            # An input that every row drops may have no slope.
            linear.append((adjoint.where(term, 0.0) if likelihood.branches else term).total())
    parameters = list(model.parameters.values())
    slopes = gradients(functools.reduce(operator.add, linear), parameters, model.host)
    outputs = [(slope, padded + x.offset) for slope, x in zip(slopes, parameters, strict=True)]

    size, nothing = adjoints_at + aligned(split.inputs), graph.constant(0.0)
    sources, cost, stepwise, loaded = [], 0.0, False, LoadedWriter()
    for roots in (nothing, nothing, inputs), (split.rest, split.violations, outputs):
        lowered = lower_in_place(model, size, *roots)
        loops = schedule([lowered.value, lowered.violations, lowered.stored_gradient])
        sources.append(emit(lowered, loops, loaded, team, gpu))
        cost += instructions(loops, team)
        stepwise |= is_stepwise(loops)
    before, after = sources
    rounding, settings = _rounding(split, loaded)
    scratch = aligned(max(code.memory.totals["scratch"] for code in sources))
    scratch_size = scratch if all(code.memory.is_fixed for code in sources) else loaded.size(scratch)
    includes = dict.fromkeys(re.findall(r"^#include.*$", before.text + "\n" + after.text, re.MULTILINE))
    parts = [f"#define SCRATCH {scratch_size}", '#include "density/batched/in_place.cuh"', HEADER, *includes]
    for name, code in ("before", before), ("after", after):
        parts.append(f"namespace {name} {{\nusing Vector = InPlace;\n{code.text}\n}}")
    text = "\n".join([*parts, rounding])
    layout = padded, inputs_at, adjoints_at, scratch
    return ChainCode(team, text, loaded.finish(), before, after, settings, cost, stepwise, *layout)


def _rounding(split: Split, loaded: LoadedWriter) -> tuple[str, list[float]]:
    """Computes again, in double, the shared scalars that follow from a few parameters.

    A shared scalar's rounding error is the same in every row, so it adds up, and must be taken out again.
    """
    function = RowFunction(0, split.model.host)
    exact: dict[int, Node] = {}
    for likelihood in split.likelihoods:
        for source, place in zip(likelihood.varying, split.places(likelihood), strict=True):
            if isinstance(source, Shared) and source.source.op is not Op.PARAMETER:
                size = len(function.graph)
                try:
                    scalar = function.element(source.source, source.at)
                except TooLongError:
                    continue
                if len(function.graph) - size <= _MAX_EXACT_NODES and all(
                    isinstance(x, Setting) or (isinstance(x, Shared) and x.source.op is Op.PARAMETER)
                    for x in inputs_of(function, scalar)
                ):
                    exact[place] = scalar
    leaves: dict[Node, str] = {}
    settings: list[float] = []
    for known, leaf in inputs_of(function, *exact.values()).items():
        if isinstance(known, Setting):
            leaves[leaf] = f"settings[{len(settings)}]"
            settings.append(known.value)
        elif isinstance(known, Shared):
            flat = int(np.ravel_multi_index(known.at, known.source.shape)) if known.at else 0
            leaves[leaf] = f"arena[{known.source.offset + flat}]"
    lines, names = statements(leaves, list(exact.values()), loaded)
    terms = "".join(f" + rounding_of(arena, {at}, {name})" for at, name in zip(exact, names, strict=True))
    opening = "MW_INLINE double rounding(const real* arena, const double* settings) {"
    body = ["  if (sizeof(*arena) == 8) return 0;", "  using real = double;", *lines, f"  return 0{terms};"]
    return "\n".join([opening, *body, "}"]), settings
