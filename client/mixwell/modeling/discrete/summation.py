"""From a graph of the joint density to one of the marginal density, whose variables draw the latents."""

import contextlib
import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from mixwell.errors import ModelError
from mixwell.modeling.conditions import log_indicator
from mixwell.modeling.discrete.cliques import columns, in_order
from mixwell.modeling.discrete.elimination import Elimination
from mixwell.modeling.discrete.enumeration import Enumeration, strides
from mixwell.modeling.discrete.factors import Addends, Factor, Part, added
from mixwell.modeling.discrete.latents import Latents
from mixwell.modeling.discrete.lookups import Ints
from mixwell.modeling.discrete.scopes import Scopes
from mixwell.modeling.discrete.steps import Sum
from mixwell.modeling.discrete.tables import Tables
from mixwell.modeling.graph import Graph, Value
from mixwell.modeling.indexing import read
from mixwell.modeling.positions import Shape
from mixwell.modeling.pruning import names_read, value_at
from mixwell.modeling.refusals import Place, Unsupported
from mixwell.modeling.tensors import Tensor, concat, known, lift, reads, shrunk
from mixwell.v1 import graph_pb2

_LARGEST_VALUE = 1 << 24  # beyond it, float32 skips whole numbers
# Stands for -inf where an observation is to be divided out again. Float64 keeps 10 decimals beside it.
_IMPOSSIBLE = -1e6
_MOST_POINTWISE = 256  # combinations of one observation, for its likelihood to be summed over them


@dataclass(frozen=True)
class DiscreteLatent:
    """`value` is its "latent" node. The bounds broadcast to it, and may read earlier such latents."""

    name: str
    value: Value
    low: Tensor
    high: Tensor


def sum_out(graph: Graph, declared: Sequence[DiscreteLatent], parameters: Collection[str]) -> list[str]:
    """Replaces the terms and the variables that read the latents. The graph must then be pruned.

    Returns the names of the variables that the graph cannot compute from a draw, which it no longer has.
    """
    graph.source = ""
    summation = _Summation(graph, parameters)
    for latent in declared:
        summation.declare(latent)
    summation.take_terms()
    summation.add_density()
    summation.add_likelihoods()
    return summation.add_variables()


@contextlib.contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except Unsupported as problem:
        raise Place(f"the density of {name!r}").error(str(problem)) from None


def _extremes(declared: DiscreteLatent, latents: Latents, scopes: Scopes) -> tuple[Tensor, Tensor]:
    """Of its bounds, over all values of `latents`. NaN for one that depends on anything else."""

    def extreme(bound: Tensor, reduce: Callable[..., Tensor]) -> Tensor:
        if known(bound):
            return np.asarray(bound, np.float64)
        if isinstance(found := scopes.of(bound), np.ndarray):
            table = Enumeration(bound.graph, latents, found, bound.size, "a bound ties").tables.of(bound)
            if isinstance(table, np.ndarray):
                return reduce(table, 0)
        return np.array(math.nan)

    return np.ceil(extreme(declared.low, np.min)), np.floor(extreme(declared.high, np.max))


class _Summation:
    def __init__(self, graph: Graph, parameters: Collection[str]) -> None:
        self._graph, self._latents = graph, Latents()
        self._scopes = Scopes(graph, self._latents)
        numbered = enumerate(graph._message.nodes)
        inputs = (value_at(graph, at) for at, x in numbered if x.op == "parameter" and x.name in parameters)
        self._parameters, self._streams = [x for x in inputs if x.size], itertools.count()
        self._factors: list[Factor] = []
        self._tables: list[Value] = []  # of each factor
        self._likelihoods: dict[str, Value] = {}
        self._whole: dict[
            str, tuple[Part, int]
        ] = {}  # the likelihoods that are one part, with its first factor

    def declare(self, declared: DiscreteLatent) -> None:
        name, value = declared.name, declared.value
        with _naming(name):
            low, high = self._range(declared)
        if not np.isfinite(low).all() or not np.isfinite(high).all():
            raise ModelError(
                f"the discrete latent {name!r} has no fixed, finite range, and the observations depend on "
                "it, so it cannot be summed out. Give it one, with a DiscreteUniform or pm.Truncated"
            )
        if (low > high).any() or max(np.abs(low).max(), np.abs(high).max()) > _LARGEST_VALUE:
            raise ModelError(
                f"the discrete latent {name!r} has values from {low.min():.0f} to {high.max():.0f}; each "
                f"of its elements needs at least one, and all must be within {_LARGEST_VALUE:,} of 0"
            )
        low, high = (shrunk(np.broadcast_to(x, value.shape)).astype(np.int64) for x in (low, high))
        self._scopes.add(latent := self._latents.add(name, value, low, high))
        ids = latent.ids.ravel()
        self._latents.require_small(ids[:1], np.array([latent.size]), value.size, "")
        if (high - low + 1 < latent.size).any():
            possible = np.arange(latent.size)[:, None] <= np.broadcast_to(high - low, value.shape).ravel()
            self._factors.append(Factor(ids[:, None], (latent.size,)))
            self._tables.append(lift(self._graph, np.where(possible, 0.0, -math.inf)))
        for below, above in (declared.low, value), (value, declared.high):
            if not known(below) and not known(above):
                self._graph.require(f"the range of {name}", below <= above)

    def _range(self, declared: DiscreteLatent) -> tuple[Tensor, Tensor]:
        """In a scan, a step's range may follow from the value before it, as a count of survivors does.

        Then each round settles at least one more step, whatever it assumes of the later ones.
        """
        bounds, shape = (declared.low, declared.high), declared.value.shape
        if not any(not known(x) and declared.name in names_read(x) for x in bounds):
            return _extremes(declared, self._latents, self._scopes)
        assumed = np.zeros((2, *shape))
        for _ in range(declared.value.size + 1):
            latents = self._latents.copy()
            latents.add(declared.name, declared.value, *assumed.astype(np.int64))
            scopes = Scopes(self._graph, latents)
            for latent in latents.all:
                scopes.add(latent)
            low, high = (np.broadcast_to(x, shape) for x in _extremes(declared, latents, scopes))
            found = np.array([low, np.maximum(low, high)])
            if np.array_equal(found, assumed) or not (np.abs(found) <= _LARGEST_VALUE).all():
                break
            assumed = found
        return low, high

    def take_terms(self) -> None:
        """Those that read a latent become factors."""
        message, addends = self._graph._message, Addends(self._scopes)
        terms = [(term.name, value_at(self._graph, term.node), term.role) for term in message.terms]
        del message.terms[:]
        for name, x, role in terms:
            if not reads(x, "latent"):
                message.terms.add(name=name, node=x.node, role=role)
                continue
            if role == graph_pb2.TERM_ROLE_LIKELIHOOD:
                self._likelihoods[name] = x
            with _naming(name):
                x = log_indicator(x) if role == graph_pb2.TERM_ROLE_REQUIREMENT else x
                for value in (addends.of(x) or [x]) if x.size else ():
                    if not reads(value, "latent"):
                        self._graph.term(f"a part of {name}", value)
                        continue
                    part = Part(name, value, self._scopes, self._latents)
                    if (
                        value is self._likelihoods.get(name)
                        and part.enumeration.tables.count <= _MOST_POINTWISE
                    ):
                        self._whole[name] = part, len(self._factors)
                    self._factors += part.factors
                    self._tables += part.tables(value)

    def add_density(self) -> None:
        self._plan = Elimination(self._latents, self._factors)
        self._sums, tables = self._summed(self._tables)
        name = f"the sum over {', '.join(latent.name for latent in self._latents.all)}"
        for factor, table in zip(self._plan.factors, tables, strict=True):
            if not factor.sizes:
                rows = len(factor.elements)
                self._graph.term(name, _guarded(table.reshape(table.shape[1:])).broadcast([rows]))

    def _summed(self, tables: Sequence[Value]) -> tuple[list[Sum], list[Value]]:
        """The sum of each step, and the tables of all factors."""
        sums, tables = [], list(tables)
        for step in self._plan.steps:
            sums.append(step.sum(self._graph, tables))
            tables.append(sums[-1].table)
        return sums, tables

    def add_likelihoods(self) -> None:
        """Leaving an observation out needs p(y[i] | the others, position) = 1 / E[1 / p(y[i] | latents)].

        That expectation is under the latents' conditional, and misses whatever y[i] rules out. So here
        nothing is impossible, and only very unlikely.
        """
        if not self._whole:
            return
        tables = list(map(_possible, self._tables))
        for part, first in self._whole.values():
            tables[first : first + len(part.factors)] = part.tables(_possible(part.value))
        found: dict[int, list[tuple[Ints, Value]]] = defaultdict(list)

        def marginal(factor: int) -> Value:
            return in_order(found[factor]) if found[factor] else self._graph.value(0.0).reshape((1, 1))

        for number, step in reversed(list(enumerate(self._summed(tables)[0], len(self._factors)))):
            for factor, rows, table in step.marginals(marginal(number)):
                found[factor].append((rows, table))
        for name, (part, first) in self._whole.items():
            each = [
                (places, -(columns(marginal(number), rows) - table).reduce("logsumexp", 0, keepdims=True))
                for number, (places, rows, table) in enumerate(part.by_element(_possible(part.value)), first)
            ]
            self._likelihoods[name] = in_order(each).reshape(part.value.shape)

    def add_variables(self) -> list[str]:
        graph, (indices, log_probability) = self._graph, self._draw()
        given = {}
        for latent in self._latents.all:
            own = read(indices, [latent.ids], latent.value.shape)
            given[latent.value.node] = (own + lift(graph, latent.low)).reshape((1, *own.shape))
        tables, message = Tables(graph, 1, given), graph._message

        def at_draw(x: Value) -> Value:
            return tables.value_of(x).reshape(x.shape) if reads(x, "latent") else x

        message.terms.add(
            name="the draw", node=_guarded(log_probability).node, role=graph_pb2.TERM_ROLE_CONDITIONAL
        )
        for name, x in self._likelihoods.items():
            message.terms.add(name=name, node=at_draw(x).node, role=graph_pb2.TERM_ROLE_POINTWISE)
        variables, lost = [(x.name, value_at(graph, x.node)) for x in message.variables], []
        del message.variables[:]
        for name, x in variables:
            if reads(x, "latent") and any(name == graph.definition(each).name for each in self._parameters):
                raise ModelError(
                    f"the bounds of {name!r} depend on a discrete latent; give it fixed bounds, and scale or "
                    "shift it where it is used"
                )
            try:
                graph.derived(name, at_draw(x))
            except Unsupported:
                lost.append(name)
        return lost

    def _draw(self) -> tuple[Value, Value]:
        """The index of each element's value, and their log probability. The last step draws first."""
        drawn: list[Value] = []
        logs, places = [], np.zeros(len(self._latents.sizes) + 1, np.int64)  # the last is for vacant places
        for step, each in zip(self._plan.steps[::-1], self._sums[::-1], strict=True):
            given, (elements, sizes) = None, (step.result.elements, step.result.sizes)
            if sizes:
                given = (concat(drawn, 0).take(places[elements]) * strides(sizes)).sum(1)
            result = each.draw(given, self._uniform)
            places[result.elements] = sum(x.size for x in drawn) + np.arange(len(result.elements))
            drawn.append(result.indices)
            logs.append(result.log_probability)
        return read(concat(drawn, 0), [places[:-1]], places[:-1].shape), added(logs)

    def _uniform(self, shape: Shape) -> Value:
        return self._graph.node("uniform", self._parameters, [next(self._streams), *shape], shape)


def _guarded(x: Value) -> Value:
    """An impossible value of a latent has no weight, and often an infinite slope. Behind a `where`, the
    server's gradient takes their product for 0."""
    return x.apply("equal", -math.inf).where(-math.inf, x)


def _possible(log_density: Value) -> Value:
    return log_density.apply("equal", -math.inf).where(_IMPOSSIBLE, log_density)
