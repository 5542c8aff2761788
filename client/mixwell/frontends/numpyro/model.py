"""A NumPyro model as a target."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import pandas
from numpyro import distributions, handlers
from numpyro.infer.util import potential_energy, unconstrain_fn

from mixwell.errors import InvalidArgumentError, MixwellError, ModelError
from mixwell.export import Labels
from mixwell.frontends.numpyro import equations
from mixwell.frontends.numpyro.contexts import NoKeys, private_views
from mixwell.frontends.numpyro.translate import Translator
from mixwell.modeling.graph import Graph
from mixwell.modeling.positions import Array, Shape, split
from mixwell.modeling.refusals import frames_of, refusing
from mixwell.modeling.tensors import known, lift, varies
from mixwell.modeling.traced import Trace, TracedModel, add_term
from mixwell.v1 import graph_pb2

Sites = dict[str, dict[str, Any]]
_FIRST_POINT_SCALES = (1.0, 0.1, 0.0)


class NumPyroModel(TracedModel):
    """Made by `mixwell.from_numpyro`."""

    def __init__(self, fn: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if not callable(fn):
            raise InvalidArgumentError(
                f"fn is a {type(fn).__name__}; pass the model's function, then its data"
            )
        self._fn = fn
        self._arguments = args, kwargs
        self._double = True  # whether JAX runs it in 64 bits
        super().__init__()

    def _state(self) -> Iterable[Any]:
        leaves, structure = jax.tree.flatten(self._arguments)
        yield structure
        for x in leaves:
            if isinstance(x, pandas.DataFrame):
                yield from (part for label, column in x.items() for part in (label, column.to_numpy()))
            elif isinstance(x, pandas.Series):
                yield x.to_numpy()
            else:
                yield x if isinstance(x, np.ndarray | int | float) else id(x)

    def _make_trace(self) -> Trace:
        with refusing(equations.locate, _explain):
            try:
                return self._traced(double=True)
            except TypeError as error:
                # A loop that starts from a float32 array of the model's own cannot carry float64.
                if jax.config.jax_enable_x64 or "32[" not in str(error):
                    raise
                return self._traced(double=False)

    def _traced(self, double: bool) -> Trace:
        self._double = double
        with self._jax():
            args, kwargs = _widened(self._arguments)
            model = functools.partial(self._fn, *args, **kwargs)
            sites = _sites(model)
            fixed = {name: s["value"] for name, s in sites.items() if s["type"] in ("param", "mutable")}
            self._model = lambda: handlers.seed(NoKeys(handlers.substitute(model, data=fixed)), 0)()
            layout = {name: _free_shape(site) for name, site in sites.items() if _is_latent(site)}
            translator, observed = _translated(self._model, sites, layout)
        density = jax.jit(lambda q: -potential_energy(self._model, (), {}, split(q, layout)))
        with_gradient = jax.jit(jax.value_and_grad(density))

        def evaluate(position: Array) -> tuple[float, Array]:
            with self._jax(), refusing(equations.locate, _explain):
                try:
                    value, slopes = with_gradient(position)
                except (ValueError, NotImplementedError):  # JAX lacks some slopes, such as betainc's
                    value, slopes = density(position), position * np.nan
            return float(value), np.asarray(slopes)

        shapes = {name: jnp.shape(sites[name]["value"]) for name in layout}
        labels = Labels(dims=_dims(sites), observed=observed)
        return Trace(translator.graph, layout, shapes, labels, evaluate, translator.single_precision)

    def _free_values(self, values: dict[str, Array]) -> dict[str, Array]:
        def with_check(values: dict[str, Any]) -> dict[str, Any]:
            sites = handlers.trace(handlers.substitute(self._model, data=values)).get_trace()
            free = unconstrain_fn(self._model, (), {}, values)
            inside = {name: jnp.all(sites[name]["fn"].support(x)) for name, x in values.items()}
            return {name: jnp.where(inside[name], free[name], jnp.nan) for name in values}

        with self._jax(), refusing(equations.locate, _explain):
            return {name: np.asarray(x) for name, x in jax.jit(jax.vmap(with_check))(values).items()}

    @contextlib.contextmanager
    def _jax(self) -> Iterator[None]:
        """On the CPU, so that JAX takes no memory from a server on the same card."""
        try:
            device = jax.devices("cpu")[0]
        except RuntimeError:
            device = None
        with private_views(), jax.enable_x64(self._double), jax.default_device(device):
            yield


def _widened(x: Any) -> Any:
    """Arguments in 64 bits. `jax.tree.map` would change the order of a dict."""
    if type(x) is dict:
        return {key: _widened(entry) for key, entry in x.items()}
    if type(x) in (list, tuple):
        return type(x)(map(_widened, x))
    if not (isinstance(x, jax.Array) or type(x) is np.ndarray) or not jnp.issubdtype(x.dtype, jnp.number):
        return x
    array = np.asarray(x)
    array = array.astype({"f": np.float64, "i": np.int64}.get(array.dtype.kind, array.dtype))
    return jnp.asarray(array) if isinstance(x, jax.Array) else array


def _explain(error: Exception) -> str:
    problem = str(error).strip().partition("\n")[0][:400]
    in_pandas = any(path.startswith(equations.PANDAS) for path, _ in frames_of(error))
    if in_pandas and "Tracer" in type(error).__name__ + problem:
        return f"{problem} Give the model pandas data as arrays, with .to_numpy()"
    if isinstance(error, jax.errors.ConcretizationTypeError | jax.errors.TracerArrayConversionError):
        return f"{problem} Use jax.numpy on parameters, and jnp.where in place of `if`"
    return problem


def _is_latent(site: dict[str, Any]) -> bool:
    return site["type"] == "sample" and not site["is_observed"]


def _free_shape(site: dict[str, Any]) -> Shape:
    return tuple(distributions.biject_to(site["fn"].support).inverse_shape(jnp.shape(site["value"])))


def _sites(model: Callable[[], Any]) -> Sites:
    """One run on plain arrays, in which NumPyro checks the data. A bad choice of point is retried."""
    random = np.random.default_rng(0)

    def choose(scale: float, site: dict[str, Any]) -> Any:
        _refuse_unsupported(site)
        if not _is_latent(site):
            return None
        transform = distributions.biject_to(site["fn"].support)
        shape = transform.inverse_shape(site["kwargs"].get("sample_shape", ()) + site["fn"].shape())
        return transform(jnp.asarray(scale * random.uniform(0, 1, shape)))

    def run(scale: float) -> Sites:
        chosen = handlers.substitute(handlers.seed(model, 0), substitute_fn=functools.partial(choose, scale))
        sites = handlers.trace(chosen).get_trace()
        for site in sites.values():
            _refuse_unsupported(site)
        return sites

    for scale in _FIRST_POINT_SCALES[:-1]:
        try:
            return run(scale)
        except ValueError as error:
            if isinstance(error, MixwellError):
                raise
    return run(_FIRST_POINT_SCALES[-1])


def _refuse_unsupported(site: dict[str, Any]) -> None:
    name = site.get("name")
    if site["type"] == "plate" and site["args"][1] not in (None, site["args"][0]):
        raise ModelError(
            f"the plate {name!r} subsamples {site['args'][1]} of {site['args'][0]}, and Mixwell needs the "
            "exact density; remove subsample_size"
        )
    if site["type"] == "deterministic" and isinstance(site["value"], dict):
        raise ModelError(f"the deterministic site {name!r} is a dict; give each of its arrays a site")
    if not _is_latent(site):
        return
    fn = site["fn"]
    while isinstance(fn, distributions.ExpandedDistribution | distributions.Independent):
        fn = fn.base_dist
    if isinstance(fn, distributions.Delta):
        raise ModelError(f"the latent site {name!r} is a Delta; use numpyro.deterministic for it")
    if fn.support.is_discrete:
        raise ModelError(
            f"the site {name!r} ({type(fn).__name__}) is a discrete latent, which has no gradient. Sum it "
            "out, with MixtureSameFamily or logsumexp, or pass its data if it is meant to be observed"
        )


def _is_likelihood(site: dict[str, Any]) -> bool:
    fn = site.get("fn")
    while isinstance(fn, distributions.ExpandedDistribution | distributions.MaskedDistribution):
        fn = fn.base_dist
    return site["type"] == "sample" and site["is_observed"] and not isinstance(fn, distributions.Unit)


def _translated(
    model: Callable[[], Any], sites: Sites, layout: dict[str, Shape]
) -> tuple[Translator, dict[str, Array]]:
    """Also the observed data. Values that hold imputed latents are not data."""
    if not layout:
        raise ModelError("the model has no latent sample site, so there is nothing to sample; add one")
    observed = {name: np.array(site["value"]) for name, site in sites.items() if _is_likelihood(site)}
    keys: list[tuple[str, bool]] = []  # a site's name, and whether the output is its density

    def outputs(*free: Any) -> list[Any]:
        with handlers.trace() as seen:
            potential_energy(model, (), {}, dict(zip(layout, free, strict=True)))
        found = {(name, True): _log_density(site) for name, site in seen.items() if site["type"] == "sample"}
        for name, site in seen.items():
            if name in layout or name in observed or site["type"] == "deterministic":
                found[name, False] = jnp.asarray(site["value"])
        keys.extend(found)
        return list(found.values())

    jaxpr, values = equations.opened(jax.make_jaxpr(outputs)(*(np.zeros(shape) for shape in layout.values())))
    translator = Translator(graph := Graph())
    for variable, (name, shape) in zip(jaxpr.invars, layout.items(), strict=True):
        values[variable] = graph.node("parameter", [], (), shape, name=name)
    for (name, density), atom in zip(keys, jaxpr.outvars, strict=True):
        translator.site = name if name in sites else name[1 : -len("_log_det")]
        translator.compute(jaxpr.eqns, [atom], values)
        value = equations.value_of(atom, values)
        if density:
            role = graph_pb2.TERM_ROLE_UNSPECIFIED if name in sites else graph_pb2.TERM_ROLE_JACOBIAN
            role = graph_pb2.TERM_ROLE_LIKELIHOOD if name in sites and _is_likelihood(sites[name]) else role
            add_term(graph, translator.site, value, role)
        elif name not in observed:
            graph.derived(name, lift(graph, value))
        elif not known(value) and varies(value):
            del observed[name]
    return translator, observed


def _log_density(site: dict[str, Any]) -> Any:
    extra = [site["intermediates"]] if site["intermediates"] else []
    density = site["fn"].log_prob(site["value"], *extra)
    return jnp.asarray(density if site["scale"] is None else site["scale"] * density)


def _dims(sites: Sites) -> dict[str, tuple[str | None, ...]]:
    """Axes are named after their plates."""
    dims = {}
    for name, site in sites.items():
        if site["type"] not in ("sample", "deterministic"):
            continue
        shape = jnp.shape(site["value"])
        batch = len(shape) - (site["fn"].event_dim if site["type"] == "sample" else 0)
        names: list[str | None] = [None] * len(shape)
        for plate in site.get("cond_indep_stack", ()):
            if plate.dim is not None and batch + plate.dim >= 0 and shape[batch + plate.dim] == plate.size:
                names[batch + plate.dim] = plate.name
        if len(events := site.get("infer", {}).get("event_dims", ())) == len(shape) - batch:
            names[batch:] = events
        dims[name] = tuple(names)
    return dims
