"""A user's own model, in torch, PyMC, NumPyro or Stan. A library is imported only when it is used."""

import importlib.util
import math
import os
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from mixwell.errors import InvalidArgumentError, PreconditionError
from mixwell.export import import_extra
from mixwell.modeling.new_data import checked_copies
from mixwell.modeling.ode import DEFAULT_MAX_STEPS
from mixwell.modeling.pickling import Portable, unwrapped
from mixwell.modeling.probe import encode_probe, with_probe
from mixwell.modeling.supports import Support, unconstrain_all
from mixwell.modeling.symbolic import Inputs, OwnCheck, SymbolicTarget, SymbolicTrace
from mixwell.modeling.targets import Target
from mixwell.modeling.traced import TracedModel
from mixwell.modeling.user_code import UserCode
from mixwell.v1 import target_pb2
from mixwell.wire.arguments import Seed
from mixwell.wire.transport import Sender


@dataclass(frozen=True, eq=False)
class Model(SymbolicTarget):
    """A log density over named parameters.

    `log_prob` is called with each parameter and each entry of `data` by name, as float64 tensors
    (int64 for integer arrays). It returns a tensor or a dict of named tensors, all of whose elements
    are summed; Mixwell adds the Jacobians of the supports in `params`. Named terms that read data are
    pointwise log-likelihoods. `derived` takes the same arguments and returns a dict of further
    values to report. Both are traced anew at each use, so they see changes to their data.
    """

    log_prob: Callable[..., Any]
    params: Mapping[str, Support]
    data: Mapping[str, Any] | None = None
    derived: Callable[..., Mapping[str, Any]] | None = None

    def __post_init__(self) -> None:
        if not callable(self.log_prob) or not (self.derived is None or callable(self.derived)):
            raise InvalidArgumentError(
                "log_prob and derived must be functions of the parameters and the data"
            )
        named = isinstance(self.params, Mapping) and all(isinstance(name, str) for name in self.params)
        if not named or not self.params or not all(isinstance(s, Support) for s in self.params.values()):
            raise InvalidArgumentError(
                "params must map each name to a support, as in {'mu': mixwell.real(3)}"
            )
        if not (self.data is None or hasattr(self.data, "items")):
            raise InvalidArgumentError("data must map names to arrays, as a dict or a data frame does")
        if shared := [name for name in self.params if self.data is not None and name in self.data]:
            raise InvalidArgumentError(f"{shared[0]!r} names both a parameter and data; rename one")

    def with_data(self, /, **data: Any) -> "Model":
        current = self._named_data()
        return replace(self, data=current | checked_copies(data, current, "the keys of the model's data"))

    def _named_data(self) -> dict[str, Any]:
        return {} if self.data is None else dict(self.data.items())

    def __getstate__(self) -> dict[str, Any]:
        functions = {"log_prob": self.log_prob, "derived": self.derived}
        return vars(self) | {name: Portable(name, x) for name, x in functions.items() if x is not None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(unwrapped(state))

    def _target_message(self, send: Sender) -> target_pb2.Target:
        _require_torch()
        from mixwell.frontends.torch.trace import trace

        graph, probe = trace(self.log_prob, self.params, self.data, self.derived)
        return with_probe(graph._target_message(send), encode_probe(probe, send))

    def _unconstrain(self, values: Mapping[str, Any]) -> Any:
        return unconstrain_all(self.params, values)

    def _functions(self) -> tuple[Any, ...]:
        return self.log_prob, self.derived

    def _origin(self) -> Hashable:
        return id(self.log_prob), id(self.derived), tuple(self.params.items())

    def _inputs(self) -> Inputs:
        _require_torch()
        from mixwell.frontends.torch.inputs import data_arrays

        return data_arrays(self.data, self.log_prob, self.derived)

    def _symbolic_trace(self, inputs: Inputs) -> SymbolicTrace:
        from mixwell.frontends.torch.trace import symbolic_trace

        return symbolic_trace(self.log_prob, self.params, inputs, self.derived)

    def _own_check(self) -> OwnCheck:
        from mixwell.frontends.torch.trace import trace

        _, probe = trace(self.log_prob, self.params, self.data, self.derived)
        return OwnCheck(lambda: probe, probe is not None and bool(np.isfinite(probe.values).any()))

    def _may_branch_on_lengths(self, given_as_number: bool) -> bool:
        return UserCode(self.log_prob, self.derived).may_branch_on_lengths(given_as_number)


def from_pymc(model: Any = None) -> TracedModel:
    """A PyMC model as a target; by default the model of the enclosing `with` block.

    Draws hold its free variables and deterministics, and chains start around its initial point.
    """
    import_extra("pymc", "pymc")
    from mixwell.frontends.pymc.model import PyMCModel

    return PyMCModel(model)


def from_numpyro(fn: Callable[..., Any], /, *args: Any, **kwargs: Any) -> TracedModel:
    """The NumPyro model `fn(*args, **kwargs)` as a target. Draws hold its latent and deterministic sites."""
    import_extra("numpyro", "numpyro")
    from mixwell.frontends.numpyro.model import NumPyroModel

    return NumPyroModel(fn, args, kwargs)


def from_stan(
    program: str | os.PathLike[str],
    data: Mapping[str, Any] | str | os.PathLike[str] | None = None,
    *,
    include_paths: Sequence[str | os.PathLike[str]] = (),
    seed: Seed = 0,
) -> Target:
    """A Stan program, given as a path or as its text, with its data as a dict or the path of a JSON file.

    Draws hold its parameters, transformed parameters and generated quantities. `#include` reads from the
    program's folder and from `include_paths`. `seed` is for random numbers in transformed data.
    """
    from mixwell.frontends.stan.model import StanModel

    return StanModel.load(program, data, include_paths, seed)


def scan(
    step: Callable[[Any, Any], tuple[Any, Any]],
    init: Any,
    xs: Any = None,
    length: int | None = None,
    reverse: bool = False,
) -> tuple[Any, Any]:
    """A loop for a Model's function that compiles as a loop, however long: (last carry, stacked outputs).

    `step(carry, x)` returns the next carry and an output, for each entry `x` along the first axis of
    `xs`. Each of these is a tensor, None, or a tuple or dict of them, and the carry keeps its shapes.
    Without `xs`, pass `length`. With `reverse` the last entry comes first, and outputs keep the order
    of `xs`. Outside a model this is a plain Python loop.
    """
    _require_torch()
    from mixwell.frontends.torch import loops

    return loops.scan(step, init, xs, length, reverse)


def ode(
    flow: Callable[..., Any],
    y0: Any,
    times: Any,
    *args: Any,
    t0: Any = 0,
    rtol: float = 1e-6,
    atol: float = 1e-6,
    stiff: bool = False,
    max_steps: int = DEFAULT_MAX_STEPS,
    max_step: float = math.inf,
) -> Any:
    """For a Model's function: the states at `times`, where dy/dt = flow(t, y, *args) and y(t0) = y0.

    The result has shape (times, *y0.shape). Parts of the state that do not meet, as those of different
    subjects, are solved side by side. `stiff` chooses an implicit method in place of Dormand-Prince. Where a
    solve fails, or takes more than `max_steps` steps, the density is zero. `max_step` bounds a step's length.
    Outside a model SciPy solves it, with no gradient.
    """
    _require_torch()
    if importlib.util.find_spec("scipy") is None:
        raise PreconditionError("mixwell.ode checks its solution against SciPy's; run `pip install scipy`")
    from mixwell.frontends.torch.ode import solve

    settings = {"rtol": rtol, "atol": atol, "stiff": stiff, "max_steps": max_steps, "max_step": max_step}
    return solve(flow, y0, times, args, t0, settings)


def _require_torch() -> None:
    if importlib.util.find_spec("torch") is None:
        raise PreconditionError(
            "a Model is traced with torch; run `pip install torch`, or build a mixwell.Graph"
        )
