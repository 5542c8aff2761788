"""Draws, with their diagnostics."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from mixwell import export
from mixwell.errors import MixwellError, NotFoundError, PreconditionError, UnavailableError, emit
from mixwell.progress import progress_bar, waiting
from mixwell.v1 import draws_pb2
from mixwell.wire.delivery import Arrays, Delivery, arrives_whole
from mixwell.wire.handles import Handle
from mixwell.wire.transport import Transport

if TYPE_CHECKING:
    import pandas

_LIKELIHOOD_BYTES = 64 << 20  # up to this size, it is loaded before a private server ends
_POLL_SECONDS = 0.1
_NO_SERVER = SimpleNamespace(closed=True)


class UnknownVariableError(NotFoundError, KeyError):
    __str__ = Exception.__str__  # KeyError's would quote the message


class Draws(Mapping[str, NDArray[Any]]):
    """Constrained values by name, each (chain, draw, ...)."""

    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, values: Arrays, stats: Arrays) -> None:
        self._values, self._stats = values, stats
        self.shapes = {name: value.shape[2:] for name, value in values.items()}

    @property
    def stats(self) -> Arrays:
        """The sampler's statistics, each (chain, draw)."""
        return self._stats

    def __getitem__(self, name: str) -> NDArray[Any]:
        if name not in self:
            raise UnknownVariableError(f"there are no draws of {name!r}; choose from {list(self)}")
        return self._values[name]

    def pooled(self) -> Arrays:
        """All chains' draws together, each (chain * draw, ...), as NumPyro's Predictive takes them."""
        return {name: x.reshape(x.shape[0] * x.shape[1], *x.shape[2:]) for name, x in self.items()}

    def __contains__(self, name: object) -> bool:
        return name in self.shapes

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes)

    def __len__(self) -> int:
        return len(self.shapes)


class Posterior(Handle, Draws):
    """The result of sampling. Very large sets of draws stay on the server until they are first read."""

    # These defaults also serve pickles of earlier releases.
    reparameterized: Sequence[str] = ()  # parameters that the sampler moved in other coordinates
    # From SMC: the log of the density's integral, its standard error, and each group's own estimate.
    log_evidence: float | None = None
    log_evidence_error: float | None = None
    group_log_evidences: NDArray[np.float64] | None = None

    def __init__(self, transport: Transport, draws_id: str, chains: Any, one_shot: bool) -> None:
        """`chains` are the `Chains` that can extend it, or None."""
        Handle.__init__(self, transport, draws_id, one_shot)
        Draws.__init__(self, {}, {})
        self._chains, self._thin = chains, 1
        self._labels = export.Labels() if chains is None else chains._labels
        self._likelihoods: Arrays = {}
        self._lost = "the connection was closed first; call load() before closing it"

    def _describe(self, progress: bool | None = None) -> None:
        with waiting("Summary", progress):
            reply = self._transport.call(draws_pb2.GetDrawsRequest(id=self.id))
        self._values, self._stats, self._likelihoods = {}, {}, {}
        self._summary, self._columns = self._transport.array(reply.summary), list(reply.summary_columns)
        self._layout = reply.layout
        self._likelihood_shapes = {value.name: tuple(value.shape) for value in reply.likelihoods}
        self.shapes = {value.name: tuple(value.shape) for value in reply.variables}
        self.num_chains: int = reply.chains
        self.num_draws: int = reply.draws
        self.divergences: int = reply.divergences
        self.gradient_evaluations: int = reply.gradient_evaluations
        self.seed: int = reply.seed
        self.reparameterized = list(reply.reparameterized)
        if reply.HasField("evidence"):
            evidence = reply.evidence
            self.log_evidence, self.log_evidence_error = evidence.log_evidence, evidence.log_evidence_error
            self.group_log_evidences = np.array(evidence.group_log_evidences)
        self.warnings: list[str] = list(reply.warnings)
        self.device: str = reply.execution.device
        self.precision: str = reply.execution.precision
        self.path: str = reply.execution.path
        self.warmup_seconds: float = reply.warmup_seconds
        self.sampling_seconds: float = reply.sampling_seconds
        self._transport.dependents[id(self)] = self

    def _deliver(
        self, notes: Sequence[str] = (), early: Delivery | None = None, progress: bool | None = None
    ) -> Self:
        """`early` began while the draws were made. If it failed, they are read again."""
        notes = list(notes)
        try:
            if early and early.layout == self._layout:
                with contextlib.suppress(MixwellError):
                    self._receive(early, progress)
            elif early:  # another client has added draws
                early.cancel()
            if not self._stats and arrives_whole(self._layout):
                with contextlib.suppress(MemoryError):  # they stay on the server
                    self._fetch(self.shapes, True, progress)
        except KeyboardInterrupt:
            notes.append("Fetching was interrupted; the draws stay on the server until they are read.")
        self.warnings = emit([*notes, *self.warnings])
        return self

    def _bytes(self, shapes: Mapping[str, tuple[int, ...]]) -> int:
        values = sum(map(math.prod, shapes.values()))
        return self.num_chains * self.num_draws * values * np.dtype(self.precision).itemsize

    def _fetch(
        self, variables: Iterable[str] = (), stats: bool = False, progress: bool | None = None
    ) -> None:
        missing, stats = {name for name in variables if name not in self._values}, stats and not self._stats
        if missing or stats:
            self._require_server()
            self._receive(Delivery(self._transport, self.id, self._layout, missing, stats), progress)

    def _receive(self, delivery: Delivery, progress: bool | None) -> None:
        total = delivery.size >> 20
        try:
            with progress_bar("Fetching", total, progress, brief=True) as update:
                while not delivery.wait(_POLL_SECONDS):
                    update(delivery.received >> 20, "MiB")
                update(total, "MiB")
        finally:
            delivery.cancel()
        self._values |= delivery.values
        self._stats |= delivery.statistics

    def _require_server(self) -> None:
        if self._transport.closed:
            raise UnavailableError(f"these draws were left on the server: {self._lost}")

    def load(self) -> Self:
        """Bring all draws and statistics to the client."""
        self._fetch(self.shapes, stats=True)
        return self

    def __getitem__(self, name: str) -> NDArray[Any]:
        self._fetch([name] if name in self else [])
        return super().__getitem__(name)

    @property
    def stats(self) -> Arrays:
        """lp, energy, acceptance_rate, step_size, n_steps, tree_depth, diverging and the sampler's own."""
        self._fetch(stats=True)
        return self._stats

    def log_likelihood(self) -> Arrays:
        """Each likelihood term's elements at every draw, computed on the server."""
        if missing := [name for name in self._likelihood_shapes if name not in self._likelihoods]:
            self._require_server()
            reply = self._transport.call(draws_pb2.ReadDrawsRequest(id=self.id, likelihoods=missing))
            self._likelihoods |= self._transport.arrays(reply.likelihoods)
        return self._likelihoods

    def summary(self) -> "pandas.DataFrame":
        """Mean, sd, quantiles, Monte Carlo errors, bulk and tail ESS and R-hat of every element."""
        import pandas

        rows = [label for name, shape in self.shapes.items() for label in export.element_labels(name, shape)]
        return pandas.DataFrame(self._summary, rows, self._columns, copy=True)

    @property
    def min_ess(self) -> float:
        """The smallest bulk or tail effective sample size; NaN if there is none."""
        sizes = self._summary[:, [self._columns.index("ess_bulk"), self._columns.index("ess_tail")]]
        return float(np.fmin.reduce(sizes, None, initial=np.nan))

    def extend(self, draws: int | None = None, *, until_ess: float | None = None, **options: Any) -> Self:
        """Add draws from the same chains, with no new warm-up. Takes `max_draws` and `progress` too."""
        if self._chains is None:
            raise PreconditionError(
                "these draws are not tied to chains; call sample() on their chains for more"
            )
        self._chains._sample(self, draws, self._thin, (), until_ess, **options)
        return self

    def to_arviz(
        self,
        log_likelihood: bool = True,
        *,
        dims: Mapping[str, Sequence[str]] | None = None,
        coords: Mapping[str, Any] | None = None,
    ) -> Any:
        """An InferenceData (ArviZ 0.x) or a DataTree (1.x), with the likelihood terms if there are any.

        `dims` and `coords` add to those of a PyMC or NumPyro model, whose data are included too.
        """
        labels = self._labels.updated(dims, coords)
        groups = {"posterior": dict(self.load()), "sample_stats": self.stats}
        try:
            if log_likelihood and self._likelihood_shapes:
                groups["log_likelihood"] = self.log_likelihood()
        except UnavailableError:
            emit(["The log-likelihood is left out: call log_likelihood() before the connection closes."])
        attributes: dict[str, Any] = {
            "seed": str(self.seed),
            "device": self.device,
            "precision": self.precision,
        }
        if self.group_log_evidences is not None:
            attributes |= {"log_evidence": self.log_evidence, "log_evidence_error": self.log_evidence_error}
            each = np.repeat(self.group_log_evidences[:, None], self.num_draws, 1)
            groups["sample_stats"] = self.stats | {"log_marginal_likelihood": each}  # as PyMC names it
        return export.to_arviz(groups, attributes, labels)

    def plot(self, variables: Sequence[str] | None = None, rows: int = 12) -> Any:
        """A matplotlib figure with the density and the trace of the first `rows` elements."""
        names = [variables] if isinstance(variables, str) else variables or list(self)
        return export.plot_traces(self, names, rows)

    def delete(self) -> None:
        """Delete the draws from the server. What has been loaded stays readable."""
        super().delete()
        self._transport.dependents.pop(id(self), None)
        self._release()

    def _before_close(self, server_ends: bool) -> None:
        if not server_ends:
            self._release()
            return
        try:
            self.load()
            if self._bytes(self._likelihood_shapes) <= _LIKELIHOOD_BYTES:
                self.log_likelihood()
        except (MixwellError, MemoryError) as error:
            self._lost = f"they could not be loaded before the private server ended ({error!r})"
            if len(self._values) < len(self):
                emit([f"The draws of {self.id} are lost: {self._lost}. The summary remains."])

    def _release(self) -> None:
        for handle in self, self._chains:
            if handle is not None and handle._finalizer:
                handle._finalizer()

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds the draws and the summary, and no tie to a server."""
        unlinked = {"_transport": _NO_SERVER, "_finalizer": None, "_chains": None, "_layout": None}
        return vars(self.load()) | unlinked | {"_lost": "they were not loaded when the result was pickled"}

    def __repr__(self) -> str:
        return (
            f"<Posterior of {', '.join(self)}: {self.num_chains:,} chains of {self.num_draws:,} draws, "
            f"{self.precision} on {self.device}, {len(self.warnings)} warnings>"
        )
