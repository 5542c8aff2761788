"""Sorts a model's free variables into those that are sampled, summed out and drawn afterwards."""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pytensor.tensor as pt
from pymc.distributions.transforms import _default_transform
from pytensor.compile.builders import OpFromGraph
from pytensor.graph.basic import Constant
from pytensor.graph.replace import clone_replace
from pytensor.graph.traversal import ancestors
from pytensor.scan.op import Scan

from mixwell.errors import ModelError
from mixwell.frontends.pymc.operations import inner_graph
from mixwell.modeling.afterwards import drawn_afterwards

Range = tuple[Any, Any]  # the least and the greatest value, as numbers or PyTensor variables
_UNBOUNDED = -math.inf, math.inf
# By the class of the operation, from the parameters of the distribution.
_RANGES: dict[str, Callable[..., Range]] = {
    "BernoulliRV": lambda *_: (0, 1),
    "CategoricalRV": lambda p: (0, p.shape[-1] - 1),
    "DiscreteUniformRV": lambda lower, upper: (lower, upper),
    **dict.fromkeys(["BinomialRV", "BetaBinomialRV"], lambda n, *_: (0, n)),
    "HyperGeometricRV": lambda good, _, n: (0, pt.minimum(good, n)),
    **dict.fromkeys(["MultinomialRV", "DirichletMultinomialRV"], lambda n, _: (0, n.max())),
    **dict.fromkeys(["PoissonRV", "NegBinomialRV", "DiscreteWeibullRV"], lambda *_: (0, math.inf)),
    "GeometricRV": lambda _: (1, math.inf),
    "DiracDeltaRV": lambda value: (value, value),
}
_BOUNDING = "TruncatedRV", "CensoredRV"
_MIXTURES = "MixtureRV", "MarginalMixtureRV", "_HurdleRV"
# These only copy elements of their first inputs: of so many, or of all.
_COPIES = {
    **dict.fromkeys(["Subtensor", "AdvancedSubtensor", "AdvancedSubtensor1", "DimShuffle", "Reshape"], 1),
    **dict.fromkeys(["Alloc", "SpecifyShape", "ViewOp", "TypeCastingOp", "Unbroadcast"], 1),
    "MakeVector": None,
}


@dataclass(frozen=True)
class Latents:
    """Each list has the model's order."""

    sampled: list[Any]
    summed: list[Any]
    afterwards: list[Any]

    @classmethod
    def of(cls, model: Any) -> "Latents":
        free = model.free_RVs
        discrete = {rv.name for rv in free if _is_discrete(rv)}
        later = set[str]()
        if discrete:
            parents = {
                x.name: [rv.name for rv in reads(model, x)] for x in model.basic_RVs + model.potentials
            }
            anchors = [
                *model.observed_RVs,
                *model.potentials,
                *(rv for rv in free if not _has_draws(model, rv)),
            ]
            later = drawn_afterwards(parents, discrete, [x.name for x in anchors])
        latents = cls(
            [rv for rv in free if rv.name not in discrete | later],
            [rv for rv in free if rv.name in discrete - later],
            [rv for rv in free if rv.name in later],
        )
        if not latents.sampled:
            raise ModelError(
                "every free variable is discrete or follows from one, so there is no gradient; give "
                "a continuous parameter a prior, or use pm.sample"
            )
        return latents


def _is_discrete(x: Any) -> bool:
    """PyMC gives some censored and truncated counts the dtype of their bounds, which is a float."""
    if np.dtype(x.dtype).kind != "f" or x.owner is None:
        return np.dtype(x.dtype).kind != "f"
    op, name = x.owner.op, type(x.owner.op).__name__
    if name in _BOUNDING:
        return _is_discrete(_before_bounds(x))
    if name in _MIXTURES:
        return all(map(_is_discrete, op.dist_params(x.owner)[1:]))
    if any(kind.__name__ in ("CustomSymbolicDistRV", "PartialObservedRV") for kind in type(op).__mro__):
        return _is_discrete(_inlined(x))
    return name in _COPIES and all(map(_is_discrete, x.owner.inputs[: _COPIES[name]]))


def _before_bounds(x: Any) -> Any:
    """The variable that a censored or truncated one bounds."""
    op, inputs = x.owner.op, x.owner.inputs
    return op.base_rv_op.make_node(*inputs[:-2]).default_output() if hasattr(op, "base_rv_op") else inputs[0]


def _inlined(x: Any) -> Any:
    """An output of an OpFromGraph, as a graph of that node's own inputs."""
    inner = inner_graph(x.owner.op)
    return clone_replace(inner.outputs[x.index], dict(zip(inner.inputs, x.owner.inputs, strict=True)))


def _is_separable(rv: Any) -> bool:
    """Whether it is the missing part of a variable whose elements are independent, given its parameters.

    PyMC keeps both parts in one node if the distribution is made of others, as a zero-inflated one is.
    """
    op = rv.owner.op
    return type(op).__name__ == "PartialObservedRV" and op.ndim_supp == 0


def without_missing(model: Any, later: Sequence[Any], densities: list[Any]) -> list[Any]:
    """The density of the observed part of such a variable reads the missing part, and then drops it."""
    fillers = {}
    for rv in filter(_is_separable, later):
        observed, value = model.rvs_to_values[rv.owner.outputs[0]], model.rvs_to_values[rv]
        fillers[value] = pt.full([rv.owner.inputs[1].sum()], pt.concatenate([observed, [0]])[0]).astype(
            value.dtype
        )
    return clone_replace(densities, fillers, rebuild_strict=False) if fillers else densities


def without_transforms(model: Any, discrete: Sequence[Any]) -> Any:
    """A view of the model. PyMC takes a count whose dtype is a float for continuous, and transforms it."""
    view = object.__new__(type(model))
    vars(view).update(vars(model))
    view.rvs_to_transforms = {**model.rvs_to_transforms, **dict.fromkeys(discrete)}
    return view


def reads(model: Any, variable: Any) -> list[Any]:
    """The free variables that it reads directly, or through its bounds or its observed value.

    The observed part of a vector reads the missing part, since the two have one density.
    """
    own = (
        [*variable.owner.inputs, model.rvs_to_values[variable]]
        if variable in model.rvs_to_values
        else [variable]
    )
    found = set(ancestors(own, blockers=model.basic_RVs))
    if variable in model.observed_RVs:
        found.update(rv for rv in variable.owner.outputs if rv in model.free_RVs and not _is_separable(rv))
    return [rv for rv in model.free_RVs if rv in found]


def has_own_transform(model: Any, rv: Any) -> bool:
    """One that is not the distribution's, such as `ordered`, restricts the prior."""
    transform = model.rvs_to_transforms[rv]
    return transform is not None and not isinstance(transform, type(_default_transform(rv.owner.op, rv)))


def _has_draws(model: Any, rv: Any) -> bool:
    """Whether PyMC's random draws follow its density."""
    op = rv.owner.op
    lacks_function = "default_not_implemented" in repr(getattr(op, "_random_fn", None))
    return not (
        lacks_function or has_own_transform(model, rv) or type(op).__name__ in ("FlatRV", "HalfFlatRV")
    )


def range_of(x: Any) -> Range:
    """Bounds on a discrete variable, which broadcast to its shape. They are infinite if none is known."""
    if isinstance(x, Constant):
        return (x.data.min(), x.data.max()) if x.data.size else _UNBOUNDED[::-1]
    if x.owner is None:
        return _UNBOUNDED
    op, inputs, name = x.owner.op, x.owner.inputs, type(x.owner.op).__name__
    if name in _RANGES:
        return _RANGES[name](*op.dist_params(x.owner))
    if name in _BOUNDING:
        ends = [pt.clip(pt.cast(end, "float64"), *inputs[-2:]) for end in range_of(_before_bounds(x))]
        if name == "CensoredRV":  # a bound is one of its values, so it must be whole
            ends = [pt.switch(pt.eq(pt.floor(end), end), end, math.nan) for end in ends]
        return ends[0], ends[1]
    if name in _MIXTURES:
        return _hull(op.dist_params(x.owner)[1:])
    if name == "DiscreteMarkovChainRV":  # of pymc-extras
        return 0, inputs[0].shape[-1] - 1
    if isinstance(op, OpFromGraph):
        return range_of(_inlined(x))
    if isinstance(op, Scan):
        return _range_of_scan(x)
    if name == "Join":
        return _hull(inputs if hasattr(op, "axis") else inputs[1:])
    if name.endswith("IncSubtensor") and op.set_instead_of_inc:
        return _hull(inputs[:2])
    if (scalar := type(getattr(op, "scalar_op", None)).__name__) in ("Cast", "Identity"):
        return range_of(inputs[0])
    if scalar == "Add":
        lows, highs = zip(*(_hull([each]) for each in inputs), strict=True)
        return sum(lows), sum(highs)
    if name == "AllocEmpty":  # a scan's buffer, before it is filled
        return _UNBOUNDED[::-1]
    return _hull(inputs[: _COPIES[name]]) if name in _COPIES else _UNBOUNDED


def _range_of_scan(x: Any) -> Range:
    """Of a chain of categorical or Bernoulli draws, whose ranges are the same at every step."""
    op, inputs, body = x.owner.op, x.owner.inputs, inner_graph(x.owner.op)
    mappings = op.get_oinp_iinp_iout_oout_mappings()
    (place,) = mappings["inner_out_from_outer_out"][x.index]
    draw = body.outputs[place]
    if not draw.owner or type(draw.owner.op).__name__ not in ("BernoulliRV", "CategoricalRV"):
        return _UNBOUNDED
    first_step = {}
    for number, inner in enumerate(body.inputs):
        outer = inputs[mappings["outer_inp_from_inner_inp"][number]]
        first_step[inner] = outer[0] if getattr(outer, "ndim", 0) > getattr(inner, "ndim", 0) else outer
    start = inputs[mappings["outer_inp_from_outer_out"][x.index]]  # or only the length, if there is no state
    return _hull([clone_replace(draw, first_step, rebuild_strict=False), *[start] * (start.ndim > 0)])


def _hull(variables: Sequence[Any]) -> Range:
    lows, highs = zip(*map(range_of, variables), strict=True)
    low = functools.reduce(pt.minimum, (pt.min(pt.cast(x, "float64")) for x in lows))
    return low, functools.reduce(pt.maximum, (pt.max(pt.cast(x, "float64")) for x in highs))
