"""A PyMC model as a target."""

from collections.abc import Iterable
from typing import Any

import numpy as np
import pymc
import pytensor.tensor as pt
from pymc.backends.arviz import coords_and_dims_for_inferencedata, find_constants, find_observations
from pymc.logprob.utils import replace_rvs_by_values
from pytensor.compile.sharedvalue import SharedVariable
from pytensor.graph.traversal import ancestors

from mixwell.errors import InvalidArgumentError, ModelError
from mixwell.export import Labels
from mixwell.frontends.pymc.contexts import explaining, in_python
from mixwell.frontends.pymc.reference import Reference, compile_function
from mixwell.frontends.pymc.translate import Translator
from mixwell.modeling.graph import Graph
from mixwell.modeling.observations import Observations
from mixwell.modeling.positions import Array, join
from mixwell.modeling.tensors import lift
from mixwell.modeling.traced import Trace, TracedModel, add_term
from mixwell.v1 import graph_pb2

_ROLES = {True: graph_pb2.TERM_ROLE_LIKELIHOOD, False: graph_pb2.TERM_ROLE_UNSPECIFIED}  # by whether observed
_AFTERWARDS = ". Or remove this Deterministic, and compute it from the draws"


class PyMCModel(TracedModel):
    """Made by `mixwell.from_pymc`."""

    def __init__(self, model: Any) -> None:
        self._model = pymc.Model.get_context(error_if_none=False) if model is None else model
        if not isinstance(self._model, pymc.Model):
            raise InvalidArgumentError(
                f"model is a {type(model).__name__}; pass a pymc.Model, or call this in its `with` block"
            )
        super().__init__()

    def _state(self) -> Iterable[Any]:
        model = self._model
        shared = _shared([*model.named_vars.values(), *model.rvs_to_values.values()])
        arrays = [x.get_value(borrow=True) for x in shared if hasattr(x.type, "dtype")]
        return [list(model.named_vars), model.coords, *model.rvs_to_initial_values.values(), *arrays]

    def _make_trace(self) -> Trace:
        model = self._model
        _refuse_unsupported(model)
        with in_python(), explaining("the model"):
            start = model.initial_point(random_seed=0)
            free = [model.rvs_to_values[rv] for rv in model.free_RVs]
            layout = {rv.name: start[x.name].shape for rv, x in zip(model.free_RVs, free, strict=True)}
            # PyMC 5's sample_posterior_predictive lists the model's observed variables a second time.
            terms = list(dict.fromkeys(model.basic_RVs)) + model.potentials
            reported = model.free_RVs + model.deterministics
            outputs = [*model.logp(terms, sum=False), *model.replace_rvs_by_values(reported)]
            shared = _shared(outputs)
            translator = Translator(graph := Graph(), model.check_bounds)
            rewritten = translator.rewritten(free + shared, [_plain(x) for x in outputs])
            data = [x.get_value() for x in shared]
            parameters = [graph.node("parameter", [], (), shape, name=name) for name, shape in layout.items()]
            values, shapes = dict(zip(rewritten.inputs, parameters + data, strict=True)), {}
            labels = _labels(model)
            for place, (variable, output) in enumerate(zip(terms + reported, rewritten.outputs, strict=True)):
                optional = place >= len(terms) + len(free)
                with explaining(f"the variable {variable.name!r}", _AFTERWARDS * optional):
                    result = lift(graph, translator.compute(output, values))
                if place >= len(terms):
                    graph.derived(variable.name, result)
                    shapes[variable.name] = result.shape
                else:
                    role = _ROLES[variable in model.observed_RVs]
                    add_term(graph, variable.name, result, role, _observations(variable, labels))
            reference = Reference(rewritten, len(terms), layout, data)
            return Trace(
                graph,
                layout,
                {name: shapes[name] for name in layout},
                labels,
                reference,
                single_precision=any(x.dtype != "float64" for x in free),
                start=np.nan_to_num(join(start[x.name] for x in free), posinf=0, neginf=0),
                probe_can_wait=not reference.needs_user_code(),
            )

    def _free_values(self, values: dict[str, Array]) -> dict[str, Array]:
        model = self._model
        given = {rv: rv.type() for rv in model.free_RVs}
        free = []
        for rv, value in given.items():
            if (transform := model.rvs_to_transforms[rv]) is not None:
                unconstrained = transform.forward(value, *rv.owner.inputs)
                again = _plain(transform.backward(unconstrained, *rv.owner.inputs))
                value = pt.switch(pt.allclose(again, _plain(value), atol=1e-5), _plain(unconstrained), np.nan)
            free.append(_plain(value))
        with in_python(), explaining("init"):
            outputs = replace_rvs_by_values(free, rvs_to_values=given)
            function = compile_function(list(given.values()), outputs)
            chains = [function(*point) for point in zip(*values.values(), strict=True)]
        return dict(zip(values, map(np.stack, zip(*chains, strict=True)), strict=True))


def _shared(outputs: list[Any]) -> list[Any]:
    return [x for x in ancestors(outputs) if isinstance(x, SharedVariable)]


def _plain(x: Any) -> Any:
    """A tensor with named axes as one without."""
    return x.values if hasattr(x.type, "dims") else x


def _refuse_unsupported(model: Any) -> None:
    if not model.free_RVs:
        raise ModelError("the model has no free variable, so there is nothing to sample; add a prior")
    for rv in model.free_RVs:
        if np.dtype(rv.dtype).kind == "f":
            continue
        if rv.name.endswith("_unobserved"):
            raise ModelError(
                f"the data of {rv.name.removesuffix('_unobserved')!r} have missing values, which PyMC "
                f"makes the discrete latent {rv.name!r}; it has no gradient. Drop those rows"
            )
        raise ModelError(
            f"the variable {rv.name!r} ({rv.owner.op.name or type(rv.owner.op).__name__}) is a discrete "
            "latent, which has no gradient. Sum it out, with pm.Mixture or pymc_extras.marginalize"
        )
    for variable in model.basic_RVs + model.potentials:
        sources = ancestors([variable, model.rvs_to_values.get(variable, variable)])
        if any(x.owner and type(x.owner.op).__name__ in ("MinibatchOp", "MinibatchIndexRV") for x in sources):
            raise ModelError(
                f"the variable {variable.name!r} subsamples its data with pm.Minibatch, and Mixwell needs "
                "the exact density; pass all the data, and remove total_size"
            )
        if variable.owner and "Simulator" in type(variable.owner.op).__name__:
            raise ModelError(
                f"the variable {variable.name!r} is a Simulator, which has no density; give it a likelihood"
            )


def _observations(variable: Any, labels: Labels) -> Observations | None:
    if variable.name not in labels.observed:
        return None
    distribution = type(variable.owner.op).__name__.removesuffix("RV").replace("WeibullBeta", "Weibull")
    return Observations(variable.name, labels.observed[variable.name], distribution)


def _labels(model: Any) -> Labels:
    coords, dims = coords_and_dims_for_inferencedata(model)
    observed, constant = (
        {name: np.array(x) for name, x in find(model).items() if not hasattr(x, "tocoo")}
        for find in (find_observations, find_constants)
    )
    return Labels({name: tuple(names) for name, names in dims.items()}, coords, observed, constant)
