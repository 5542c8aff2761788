"""A NumPyro model as a target."""

import functools
import inspect
from collections.abc import Callable, Hashable, Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from numpyro import distributions, handlers

from mixwell.errors import InvalidArgumentError, ModelError
from mixwell.export import Labels
from mixwell.frontends.numpyro import equations
from mixwell.frontends.numpyro.arguments import Arguments, widened
from mixwell.frontends.numpyro.contexts import NoKeys, WithDraws, deferred_checks, on_cpu
from mixwell.frontends.numpyro.discrete import LaterSites
from mixwell.frontends.numpyro.outputs import OutputKey, site_outputs, translate_outputs
from mixwell.frontends.numpyro.reference import Reference
from mixwell.frontends.numpyro.simulator import Forwards, NumPyroSimulator
from mixwell.frontends.numpyro.sites import Sites, find_sites
from mixwell.frontends.numpyro.symbolic import trace_symbolically
from mixwell.frontends.numpyro.translate import Translator
from mixwell.modeling.afterwards import Afterwards
from mixwell.modeling.discrete.summation import sum_out
from mixwell.modeling.graph import Graph
from mixwell.modeling.pickling import Portable, unwrapped
from mixwell.modeling.positions import Array
from mixwell.modeling.pruning import comparable, pruned
from mixwell.modeling.refusals import refusing
from mixwell.modeling.symbolic import Inputs, SymbolicTrace
from mixwell.modeling.traced import Trace, TracedModel
from mixwell.modeling.user_code import UserCode
from mixwell.optional_types import is_of


class _Source:
    """The user's function, and what all the targets that come from it by `with_data` share."""

    def __init__(self, fn: Callable[..., Any]) -> None:
        self.fn = fn
        self.forwards = Forwards()
        self._first = self.digests()

    def __getstate__(self) -> dict[str, Any]:
        return {"fn": Portable("the NumPyro model's function", self.fn)}

    def __setstate__(self, state: dict[str, Any]) -> None:
        _Source.__init__(self, unwrapped(state)["fn"])

    def digests(self) -> dict[str, bytes]:
        """Of the globals and closure values that the function reads."""
        return UserCode(self.fn).digests()

    def after_tracing(self, before: dict[str, bytes], graph: Graph) -> None:
        """A change may be meant, or may be that of a loop's variable, so the results tell of it."""
        changed = [name for name, x in before.items() if self._first.get(name, x) != x]
        written = {name: x for name, x in self.digests().items() if before.get(name) != x}
        self._first |= written  # by the function itself, as to a log or a cache
        if changed := [name for name in changed if name not in written]:
            graph.warn(
                f"The model's function reads {', '.join(map(repr, changed[:5]))}, which changed after "
                "from_numpyro was called, and the new value was used. To fix a value for each target, "
                "pass it as an argument."
            )


class NumPyroModel(TracedModel):
    """Made by `mixwell.from_numpyro`."""

    _OF_ONE_TRACE = (*TracedModel._OF_ONE_TRACE, "_model", "_unsampled", "_labels_of")
    _labels_of: Callable[[Inputs], Labels] | None = None  # from a batch, which spares it a trace of its own

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not callable(fn):
            raise InvalidArgumentError(
                f"fn is a {type(fn).__name__}; pass the model's function, then its data"
            )
        self._source = _Source(fn)
        self._arguments = Arguments.of(fn, args, kwargs)
        self._double = True  # whether JAX runs it in 64 bits
        super().__init__()

    def with_data(self, /, **data: Any) -> "NumPyroModel":
        other = self._untraced_copy()
        other._arguments = self._arguments.updated(data)
        return other

    def _named_data(self) -> dict[str, Any]:
        """An argument that was left at its default is None."""
        arguments = self._arguments
        given = dict(zip(arguments.positional, arguments.args, strict=True)) | arguments.kwargs
        return {name: given.get(name) for name in arguments.names}

    def _functions(self) -> tuple[Any, ...]:
        return (self._source.fn,)

    def _simulator(self) -> NumPyroSimulator:
        return NumPyroSimulator(self)

    def _state(self) -> Iterable[Any]:
        yield self._source.digests()
        leaves, structure = jax.tree.flatten((self._arguments.args, self._arguments.kwargs))
        yield structure
        for x in leaves:
            yield x if isinstance(x, np.ndarray | int | float) else UserCode(x).digests()

    def _named_arguments(self) -> dict[str, Array]:
        args, kwargs = self._arguments.args, self._arguments.kwargs
        try:
            named = inspect.signature(self._source.fn).bind(*args, **kwargs).arguments
        except (TypeError, ValueError):
            return {}
        arrays = {}
        for name, x in named.items():
            is_table = isinstance(x, dict) or is_of(x, "pandas", "DataFrame")
            parts = {f"{name}[{key!r}]": column for key, column in x.items()} if is_table else {name: x}
            for label, part in parts.items():
                if isinstance(dtype := getattr(part, "dtype", None), np.dtype) and dtype.kind == "f":
                    arrays[label] = np.asarray(part)
        return arrays

    def _make_trace(self) -> Trace:
        with refusing(equations.locate, equations.explain):
            try:
                return self._traced(double=True)
            except TypeError as error:
                # A loop that starts from a float32 array of the model's own cannot carry float64.
                if jax.config.jax_enable_x64 or "32[" not in str(error):
                    raise
                return self._traced(double=False)

    def _traced(self, double: bool) -> Trace:
        self._double = double
        before = self._source.digests()
        with on_cpu(double):
            args, kwargs = widened((self._arguments.args, self._arguments.kwargs))
            model = functools.partial(self._source.fn, *args, **kwargs)
            sites = find_sites(model)
            if not sites.shapes:
                raise ModelError(
                    "the model has no latent sample site, so there is nothing to sample; add one"
                )
            model = handlers.substitute(model, data=sites.fixed)
            closed, keys = _traced_outputs(NoKeys(model), sites)
            jaxpr, values = equations.opened(closed)
            translator = Translator(graph := Graph())
            translated = translate_outputs(translator, jaxpr, values, keys, sites)
            later, summed = translated.afterwards, [latent.name for latent in translated.summed]
            if not (layout := {name: shape for name, shape in sites.layout.items() if name not in later}):
                raise ModelError(
                    "every latent site is discrete or follows from one, so there is no gradient; give "
                    "a continuous parameter a prior, or use NumPyro's infer_discrete"
                )
            later += sum_out(graph, translated.summed, layout) if summed else []
            inputs = dict(zip([*sites.layout, *sites.discrete], jaxpr.invars, strict=True))
            reference = Reference(
                jaxpr,
                values,
                {name: inputs[name] for name in layout},
                [inputs[name] for name in summed],
                translated.densities if sites.discrete else jaxpr.outvars[-1:],
                {x: translated.deterministics[x] for x in comparable(graph, translated.deterministics)},
                double,
            )
            examples = {
                name: np.ones(x, int if name in sites.discrete else float) for name, x in sites.shapes.items()
            }
            self._model, self._unsampled = model, {x: examples[x] for x in examples if x not in layout}
            afterwards = Afterwards(frozenset(summed))
            if later:
                run = LaterSites(model, {name: examples[name] for name in (*layout, *summed)}, later, double)
                afterwards = Afterwards(frozenset(summed), later, run.needs, run)
        self._source.after_tracing(before, graph)
        return Trace(
            pruned(graph, layout) if summed or later else graph,
            layout,
            {name: sites.shapes[name] for name in layout},
            Labels(dims=sites.dims, observed=translated.observed),
            reference,
            translator.single_precision,
            probe_can_wait=not reference.needs_user_code(),
            summed=summed,
            afterwards=afterwards,
        )

    def _labels(self) -> Labels:
        if self._labels_of and not self._digest:
            return self._labels_of(self._inputs())
        return super()._labels()

    def _origin(self) -> Hashable:
        return id(self._source)

    def _inputs(self) -> Inputs:
        return self._arguments.inputs()

    def _symbolic_trace(self, inputs: Inputs) -> SymbolicTrace:
        def bind(inputs: Inputs) -> Callable[[], Any]:
            args, kwargs = self._arguments.from_inputs(inputs)
            return functools.partial(self._source.fn, *args, **kwargs)

        before = self._source.digests()
        with on_cpu(double=True), refusing(equations.locate, equations.explain):
            graph, labels = trace_symbolically(bind, inputs)
        self._source.after_tracing(before, graph)
        return SymbolicTrace(graph._message, graph._data, labels)

    def _may_branch_on_lengths(self, given_as_number: bool) -> bool:
        return UserCode(self._source.fn).may_branch_on_lengths(given_as_number)

    def _note_shared(self, trace: SymbolicTrace) -> None:
        super()._note_shared(trace)
        self._labels_of = trace.labels

    def _free_values(self, values: dict[str, Array]) -> dict[str, Array]:
        layout = self._trace.layout

        def with_check(given: dict[str, Any]) -> dict[str, Any]:
            def centre(site: dict[str, Any]) -> Any:
                if site["type"] != "sample" or (name := site["name"]) not in layout or name in given:
                    return None
                return distributions.biject_to(site["fn"].support)(jnp.zeros(layout[name]))

            model = WithDraws(NoKeys(self._model), given | jax.tree.map(jnp.asarray, self._unsampled))
            sites = handlers.trace(handlers.substitute(model, substitute_fn=centre)).get_trace()
            free = {
                name: distributions.biject_to(sites[name]["fn"].support).inv(x) for name, x in given.items()
            }
            free |= {name: free[name][::-1] for name in model.reversed_sites & free.keys()}
            inside = {name: jnp.all(sites[name]["fn"].support(x)) for name, x in given.items()}
            centres = {name: jnp.zeros(shape) for name, shape in layout.items()}
            return centres | {name: jnp.where(inside[name], free[name], jnp.nan) for name in given}

        with on_cpu(self._double), refusing(equations.locate, equations.explain):
            return {name: np.asarray(x) for name, x in jax.jit(jax.vmap(with_check))(values).items()}


def _traced_outputs(model: Callable[[], Any], sites: Sites) -> tuple[Any, list[OutputKey]]:
    """A jaxpr of the unconstrained and the discrete latents. It gives each key, then the whole density."""
    keys: list[OutputKey] = []

    def outputs(*free: Any) -> list[Any]:
        found, density = site_outputs(model, sites, free)
        keys.extend(found)
        return [*found.values(), density]

    discrete = [np.zeros(sites.shapes[name], int) for name in sites.discrete]
    with deferred_checks():  # `find_sites` has made them
        return jax.make_jaxpr(outputs)(*map(np.zeros, sites.layout.values()), *discrete), keys
