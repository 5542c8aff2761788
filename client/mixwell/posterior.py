"""Draws, with their diagnostics."""

import contextlib
import functools
import importlib
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import fields
from typing import TYPE_CHECKING, Any, Self

import numpy as np
from numpy.typing import NDArray

from mixwell import archive, export
from mixwell.draws import Draws, UnknownVariableError
from mixwell.errors import InvalidArgumentError, MixwellError, PreconditionError, UnavailableError, emit
from mixwell.given_draws import MissingParametersError, given_draws, summary_of
from mixwell.loo import Loo, compute_loo, prior_warnings
from mixwell.modeling.afterwards import NOTHING_AFTERWARDS, Afterwards
from mixwell.modeling.fingerprint import Fingerprint
from mixwell.modeling.simulation import Fitted, Simulated
from mixwell.modeling.simulators import simulator_of
from mixwell.modeling.targets import Target
from mixwell.prediction import Simulation, new_data_warnings, require_same_coords
from mixwell.progress import progress_bar, waiting
from mixwell.v1 import draws_pb2
from mixwell.wire.arguments import Seed, as_names, as_seed
from mixwell.wire.delivery import Arrays, Delivery, arrives_whole
from mixwell.wire.handles import Handle, no_server
from mixwell.wire.keywords import hinting
from mixwell.wire.transport import Transport

if TYPE_CHECKING:
    import pandas

_LIKELIHOOD_BYTES = 64 << 20  # up to this size, it is loaded before a private server ends
_STORED_LIKELIHOOD_BYTES = 1 << 30  # up to this size, it is loaded for a pickle or a file
_POLL_SECONDS = 0.1
_UNLINKED = {
    "_transport": no_server("call this on the result that the server gave"),
    "_finalizer": None,
    "_chains": None,
    "_layout": None,
    "_target": None,
    "_fingerprint": None,
    "_afterwards": NOTHING_AFTERWARDS,
    "_lost": "they were not loaded when the result was pickled or saved",
}
# What a file holds, besides labels and leave-one-out estimates. It has the names with no leading underscore.
_SAVED = (
    "id", "shapes", "num_chains", "num_draws", "divergences", "gradient_evaluations", "seed",
    "reparameterized", "log_evidence", "log_evidence_error", "group_log_evidences", "warnings", "device",
    "precision", "path", "warmup_seconds", "sampling_seconds", "_values", "_stats", "_likelihoods",
    "_likelihood_shapes", "_summary", "_columns", "_on_server",
)  # fmt: skip


def import_summary() -> None:
    """For a caller that would otherwise only wait for the server. pandas is slow to import."""
    with contextlib.suppress(ImportError):  # `summary` raises it, and the draws do not need pandas
        importlib.import_module("mixwell.summary")


class Posterior(Handle, Draws):
    """The result of sampling. Very large sets of draws stay on the server until they are first read."""

    # These defaults also serve pickles of earlier releases.
    reparameterized: Sequence[str] = ()  # parameters that the sampler moved in other coordinates
    # From SMC: the log of the density's integral, its standard error, and each group's own estimate.
    log_evidence: float | None = None
    log_evidence_error: float | None = None
    group_log_evidences: NDArray[np.float64] | None = None
    _target: Target | None = None
    _fingerprint: Fingerprint | None = None  # of the target, as it was fitted
    _layout: Any = None  # a DrawsLayout; None once the result has been pickled or saved
    _on_server = True  # False if the result arrived whole, and no draws resource has its id
    _loos: Mapping[tuple[str, ...], Loo] = {}  # by the terms chosen; replaced, never changed in place
    _afterwards: Afterwards = NOTHING_AFTERWARDS
    _added: Mapping[str, NDArray[Any]] = {}  # the values that the client has made; replaced, as above
    _unsummarised: Collection[str] = ()  # variables whose rows of the summary the server has yet to compute

    def __init__(self, transport: Transport, draws_id: str, chains: Any, one_shot: bool) -> None:
        """`chains` are the `Chains` that can extend it, or None."""
        Handle.__init__(self, transport, draws_id, one_shot)
        Draws.__init__(self, {}, {})
        self._chains, self._thin = chains, 1
        if chains is not None:
            self._labels, self._target = chains._labels, chains._target
            self._fingerprint = chains._fingerprint
        self._likelihoods: Arrays = {}
        self._lost = "the connection was closed first; call load() before closing it"

    @classmethod
    def _from_reply(
        cls,
        transport: Transport,
        reply: draws_pb2.GetDrawsResponse,
        values: Arrays,
        stats: Arrays,
        target: Target | None,
        afterwards: Afterwards = NOTHING_AFTERWARDS,
    ) -> Self:
        """A result that has arrived whole, with any of its variables and statistics. It emits no warnings.

        `reply.variables` lists those that the summary has, and `reply.likelihoods` all the target's terms.
        """
        posterior = cls(transport, reply.resource.id, None, one_shot=False)
        posterior._read(reply)
        posterior._values, posterior._stats = afterwards.typed(values), dict(stats)
        posterior._target, posterior._on_server, posterior._afterwards = target, False, afterwards
        posterior.warnings += posterior._add_afterwards(False) if values else []
        return posterior

    @functools.cached_property
    def _labels(self) -> export.Labels:
        if self._target is None:
            return export.Labels()
        try:
            self._require_fitted_data(self._target, "a label")
        except PreconditionError:
            return export.Labels()
        return self._target._labels()

    def _require_fitted_data(self, target: Target, call: str) -> None:
        if self._fingerprint:
            self._fingerprint.require_same_data(target, call)

    def _warn_of_changed_code(self, target: Target, call: str) -> list[str]:
        return emit(self._fingerprint.code_warnings(target, call)) if self._fingerprint else []

    def _describe(self, progress: bool | None = None) -> None:
        with waiting("Summary", progress):
            reply = self._transport.call(draws_pb2.GetDrawsRequest(id=self.id, skip_on_demand=True))
        self._read(reply)
        self._transport.dependents[id(self)] = self

    def _read(self, reply: draws_pb2.GetDrawsResponse) -> None:
        self._values, self._stats, self._likelihoods, self._loos = {}, {}, {}, {}
        self._summary, self._columns = self._transport.array(reply.summary), list(reply.summary_columns)
        self._layout = reply.layout
        self._unsummarised = [x.name for x in reply.layout.variables if x.on_demand]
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
                    self._fetch([x.name for x in self._layout.variables if not x.on_demand], True, progress)
            notes += self._add_afterwards(progress)
        except KeyboardInterrupt:
            notes.append("Fetching was interrupted; the draws stay on the server until they are read.")
        self.warnings = emit([*notes, *self.warnings])
        return self

    def _add_afterwards(self, progress: bool | None) -> list[str]:
        """The model's library makes what the server lacks, for any new draws. Returns any warning."""
        afterwards, earlier = self._afterwards, self._added
        if not afterwards.names:
            return []
        done = next((x.shape[1] for x in earlier.values()), 0)
        try:
            self._fetch(afterwards.needs, progress=progress)
            with waiting("Drawing", progress):
                given = {name: self._values[name][:, done:] for name in afterwards.needs}
                made = afterwards.values(given, (self.num_chains, self.num_draws - done), [self._summary])
                added = {
                    name: np.concatenate([earlier[name], x], 1) if done else x for name, x in made.items()
                }
                rows = [summary_of(self._transport, x, len(self._columns)) for x in added.values()]
        except (MixwellError, MemoryError) as error:
            names = ", ".join(map(repr, afterwards.names))
            return [f"The result lacks {names}, which could not be computed after sampling: {error}"]
        self._added, self._summary = added, np.concatenate([self._summary, *rows])
        self._values |= added
        self.shapes |= {name: x.shape[2:] for name, x in added.items()}
        return made.warnings

    def _complete_summary(self) -> None:
        """Discrete latents are drawn, and summarised, only when they are asked for."""
        if self._unsummarised:
            self._require_server()
            with waiting("Summary"):
                reply = self._transport.call(draws_pb2.GetDrawsRequest(id=self.id))
            table = self._transport.array(reply.summary)
            self._summary, self._unsummarised = np.concatenate([table, self._summary[len(table) :]]), ()

    def _try_to_complete_summary(self) -> None:
        try:
            self._complete_summary()
        except MixwellError as error:
            emit([f"The summary has NaN in the rows of {', '.join(map(repr, self._unsummarised))}: {error}"])

    def _bytes(self, shapes: Mapping[str, tuple[int, ...]]) -> int:
        values = sum(map(math.prod, shapes.values()))
        return self.num_chains * self.num_draws * values * np.dtype(self.precision).itemsize

    def _fetch(
        self, variables: Iterable[str] = (), stats: bool = False, progress: bool | None = None
    ) -> None:
        missing, stats = {name for name in variables if name not in self._values}, stats and not self._stats
        if self._on_server and (missing or stats):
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
        self._values |= self._afterwards.typed(delivery.values)
        self._stats |= delivery.statistics

    def _require_server(self) -> None:
        if self._transport.closed:
            raise UnavailableError(f"these draws were left on the server: {self._lost}")

    def _require_server_for(self, call: str) -> None:
        if self._transport.closed:
            raise UnavailableError(
                f"{call} is computed on the server, which this result can no longer reach; call it before "
                "closing the connection, and before pickling or saving the result"
            )

    @contextlib.contextmanager
    def _draws_id(self, call: str) -> Iterator[str]:
        """The draws on the server. Those that are not there are sent for the length of the block."""
        self._require_server_for(call)
        if self._on_server:
            yield self.id
        elif self._target is None:
            raise MissingParametersError(
                f"{call} needs the target, which a result that was fetched by its id lacks; call it on the "
                "result of the job that you submitted, or sample this target again"
            )
        else:
            self._require_fitted_data(self._target, call)
            self._warn_of_changed_code(self._target, call)
            with given_draws(self._transport, self._target, self._values) as draws:
                yield draws.id

    def _values_under(self, target: Target) -> Arrays:
        """The derived variables of another target with the same parameters, at each of these draws."""
        self._require_server_for("another target's value at these draws")
        with given_draws(self._transport, target, self if self._on_server else self._values) as draws:
            reply = self._transport.call(draws_pb2.ReadDrawsRequest(id=draws.id, variables=draws.derived))
            return self._transport.arrays(reply.variables)

    def _fitted_data(self) -> dict[str, Any]:
        """By name, as far as they are known. The labels hold copies, and a target may have changed since."""
        named = self._target._named_data() if self._target and not self._labels.constant else {}
        return named | self._labels.constant

    @hinting
    def predict(self, target: Target | None = None, seed: Seed = None) -> Simulation:
        """New observations, one set at each draw, with the model's deterministics. It runs on the client.

        `target` is the fitted one by default; `with_data` gives one with new rows. A `Model` or a `Graph`
        cannot simulate, and gives its derived values, which the server computes.
        """
        seed = as_seed(seed)
        if target is None:
            if (target := self._target) is None:
                raise PreconditionError(
                    "predict needs the target, which a result lacks if it was pickled, loaded or fetched by "
                    "its id; pass it as target="
                )
            self._require_fitted_data(target, "predict with no target")
        elif isinstance(target, Mapping) or hasattr(target, "shape"):
            raise InvalidArgumentError(
                f"target is a {type(target).__name__}; give new data as a target, as in "
                "predict(target.with_data(x=new_x))"
            )
        simulator, notes = simulator_of("target", target), []
        if self._target is not None and target._functions() == self._target._functions():
            notes = self._warn_of_changed_code(target, "predict")
        if simulator:
            if coords := simulator.parameter_coords():
                require_same_coords(self._labels.coords, coords)
            fitted = Fitted(self, self.num_chains * self.num_draws, self._likelihood_shapes)
            simulated, parameters = simulator.predict(fitted, seed), fitted.read
        else:
            derived = Draws(self._values_under(target), {}).pooled()
            simulated = Simulated({}, derived, {})
            parameters = {name: shape for name, shape in self.shapes.items() if name not in derived}
        predictors = {
            x: value for x, value in self._fitted_data().items() if x not in self._likelihood_shapes
        }
        notes += emit(new_data_warnings(predictors, target._named_data(), parameters))
        notes += emit(target._range_warnings())
        if not simulated.observed and not simulated.derived:
            remedy = (
                "pass a model that observes something"
                if simulator
                else "it is only a density, so return what you want from a Model's derived= function"
            )
            raise InvalidArgumentError(f"target has nothing to simulate and no derived value; {remedy}")
        simulation = Simulation(simulated, self.num_chains, seed)
        simulation.warnings += notes
        return simulation

    def load(self) -> Self:
        """Bring all draws and statistics to the client."""
        self._fetch(self.shapes, stats=True)
        return self

    def __getitem__(self, name: str) -> NDArray[Any]:
        self._fetch([name] if name in self else [])
        if name in self.shapes and name not in self._values:
            raise UnknownVariableError(
                f"the draws of {name!r} were not kept, only their summary; choose from {list(self._values)}, "
                "or sample again with it among variables="
            )
        return super().__getitem__(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.shapes if self._on_server else self._values)

    def __len__(self) -> int:
        return len(self.shapes if self._on_server else self._values)

    def __contains__(self, name: object) -> bool:
        return name in (self.shapes if self._on_server else self._values)

    @property
    def stats(self) -> Arrays:
        """lp, energy, acceptance_rate, step_size, n_steps, tree_depth, diverging and the sampler's own."""
        self._fetch(stats=True)
        if not self._stats and not self._on_server:
            raise PreconditionError(
                "the sampler's statistics were not kept with this result; see its divergences and warnings, "
                "or sample its target alone with sample()"
            )
        return self._stats

    def log_likelihood(self) -> Arrays:
        """Each likelihood term's elements at every draw, computed on the server."""
        if self._likelihood_shapes and not self._likelihoods:
            with self._draws_id("log_likelihood()") as draws_id:
                self._read_likelihoods(draws_id)
        return self._likelihoods

    def _read_likelihoods(self, draws_id: str) -> None:
        request = draws_pb2.ReadDrawsRequest(id=draws_id, likelihoods=self._likelihood_shapes)
        self._likelihoods = self._transport.arrays(self._transport.call(request).likelihoods)

    @hinting
    def loo(self, terms: str | Sequence[str] | None = None, *, progress: bool | None = None) -> Loo:
        """Leave-one-out cross-validation by Pareto-smoothed importance sampling, computed on the server.

        Each element of each likelihood term is one observation. `terms` chooses among the terms.
        """
        result = self._loo(tuple(dict.fromkeys(as_names(terms, "terms"))), progress)
        emit(result.warnings)
        return result

    def _loo(self, terms: tuple[str, ...], progress: bool | None = None) -> Loo:
        names_all = terms == tuple(self._likelihood_shapes) and terms not in self._loos
        if names_all and (len(terms) == 1 or self._transport.closed):
            terms = ()  # otherwise they are kept apart, since the default choice may come with a warning
        if terms not in self._loos:
            with self._draws_id("loo()") as draws_id:
                self._compute_loo(draws_id, terms, progress)
        return self._loos[terms]

    def _compute_loo(self, draws_id: str, terms: tuple[str, ...], progress: bool | None) -> None:
        loo = compute_loo(self._transport, draws_id, terms, progress)
        if not terms and (parameters := getattr(self._target, "params", None)):  # a Model has them
            loo.warnings.extend(prior_warnings(loo.terms, [self.shapes.get(name) for name in parameters]))
        self._loos = {**self._loos, terms: loo}

    def _load_likelihood_and_loo(self, most_bytes: int, loo_of_any_size: bool) -> None:
        """Before the result is parted from its server."""
        fits = self._bytes(self._likelihood_shapes) <= most_bytes
        observed = self._bytes(self._likelihood_shapes) > 0 and self.num_chains * self.num_draws > 1
        needs_likelihood = fits and self._likelihood_shapes and not self._likelihoods
        needs_loo = observed and (fits or loo_of_any_size) and () not in self._loos
        if needs_likelihood or needs_loo:
            with self._draws_id("the log-likelihood") as draws_id:
                if needs_likelihood:
                    self._read_likelihoods(draws_id)
                if needs_loo:
                    self._compute_loo(draws_id, (), None)

    @hinting
    def summary(
        self, variables: str | Sequence[str] | None = None, *, labels: bool | None = None
    ) -> "pandas.DataFrame":
        """Mean, sd, quantiles, Monte Carlo errors, bulk and tail ESS and R-hat of every element.

        The index holds positions, "z[0]". Where the model has coordinates, a row prints with its label,
        "z[north]", and `.loc` takes either. With `labels=True` the index holds the labels themselves, and
        with False it knows none.
        """
        from mixwell.summary import summary_frame  # pandas is slow to import

        if not isinstance(labels, bool | None):
            raise InvalidArgumentError(f"labels is {labels!r}; it must be True, False or None")
        chosen = list(self.shapes if variables is None else dict.fromkeys(as_names(variables)))
        if unknown := [name for name in chosen if name not in self.shapes]:
            raise UnknownVariableError(
                f"variables has {unknown[0]!r}, which the summary lacks; choose from {list(self.shapes)}"
            )
        if not set(chosen).isdisjoint(self._unsummarised):
            self._try_to_complete_summary()
        known = export.Labels() if labels is False else self._labels
        return summary_frame(self._summary, self._columns, self.shapes, chosen, known, labels)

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
        dims: Mapping[str, Sequence[str | None] | None] | None = None,
        coords: Mapping[str, Any] | None = None,
    ) -> Any:
        """An InferenceData (ArviZ 0.x) or a DataTree (1.x), with the likelihood terms if there are any.

        `dims` and `coords` add to those of a PyMC or NumPyro model, whose data are included too.
        """
        labels = self._labels.updated(dims, coords)
        groups = {"posterior": dict(self.load()), "sample_stats": self._stats}
        if self.shapes and not groups["posterior"]:
            raise PreconditionError(
                "this result kept a summary and no draws; sample again with the variables that you need"
            )
        try:
            if log_likelihood and self._likelihood_shapes:
                groups["log_likelihood"] = self.log_likelihood()
        except UnavailableError:
            emit(["The log-likelihood is left out: call log_likelihood() before the connection closes."])
        except MissingParametersError as error:
            emit([f"The log-likelihood is left out: {error}."])
        attributes: dict[str, Any] = {
            "seed": str(self.seed),
            "device": self.device,
            "precision": self.precision,
        }
        if self.group_log_evidences is not None:
            attributes |= {"log_evidence": self.log_evidence, "log_evidence_error": self.log_evidence_error}
            each = np.repeat(self.group_log_evidences[:, None], self.num_draws, 1)
            groups["sample_stats"] = self._stats | {"log_marginal_likelihood": each}  # as PyMC names it
        return export.to_arviz({name: group for name, group in groups.items() if group}, attributes, labels)

    @hinting
    def plot(self, variables: Sequence[str] | None = None, rows: int = 12) -> Any:
        """A matplotlib figure with the density and the trace of the first `rows` elements."""
        names = [variables] if isinstance(variables, str) else variables or list(self)
        return export.plot_traces(self, names, rows)

    def keep(self) -> None:
        """Keep the draws on the server after this result is gone, until they are deleted."""
        if not self._on_server:
            raise PreconditionError(
                "this result arrived whole, and has no draws of its own on the server; use save() to keep it"
            )
        super().keep()

    def delete(self) -> None:
        """Delete the draws from the server. What has been loaded stays readable."""
        if self._on_server:
            super().delete()
        self._transport.dependents.pop(id(self), None)
        self._release()

    def _before_close(self, server_ends: bool) -> None:
        if not server_ends:
            if any(x.on_demand for x in self._layout.variables) and arrives_whole(
                self._layout, on_demand=True
            ):
                with contextlib.suppress(MixwellError, MemoryError):  # the user never saw them stay behind
                    self.load()._complete_summary()
            self._release()
            return
        try:
            self.load()._complete_summary()
            self._load_likelihood_and_loo(_LIKELIHOOD_BYTES, loo_of_any_size=False)
        except (MixwellError, MemoryError) as error:
            self._lost = f"they could not be loaded before the private server ended ({error!r})"
            if len(self._values) < len(self):
                emit([f"The draws of {self.id} are lost: {self._lost}. The summary remains."])

    def _release(self) -> None:
        for handle in self, self._chains:
            if handle is not None and handle._finalizer:
                handle._finalizer()

    def __getstate__(self) -> dict[str, Any]:
        """A pickle holds all that can be read from the result, and no tie to a server or a target."""
        self._load_for_storing()
        return vars(self) | _UNLINKED | {"_labels": self._labels}

    def _load_for_storing(self) -> None:
        self.load()
        if self._layout is None:  # it has been stored before
            return
        self._try_to_complete_summary()
        cause = f"it is over {_STORED_LIKELIHOOD_BYTES >> 30} GiB; call log_likelihood() first to keep it"
        try:
            self._load_likelihood_and_loo(_STORED_LIKELIHOOD_BYTES, loo_of_any_size=True)
        except MissingParametersError:
            return  # it never had a log-likelihood to lose
        except (MixwellError, MemoryError) as error:
            cause = str(error) or "it does not fit in memory"
        if self._likelihood_shapes and not self._likelihoods:
            emit([f"The result is stored without its log-likelihood: {cause}."])

    def save(self, path: archive.FilePath) -> None:
        """Write the draws, summary, labels, log-likelihood and `loo` to a file, for `mixwell.load`."""
        self._load_for_storing()
        state = {name.removeprefix("_"): getattr(self, name) for name in _SAVED}
        loos = {terms: vars(loo) for terms, loo in self._loos.items()}
        archive.write(path, "posterior", state | {"labels": self._labels.saved(), "loos": loos})

    @classmethod
    def _from_saved(cls, state: Mapping[str, Any]) -> Self:
        posterior = cls.__new__(cls)
        vars(posterior).update({name: state[name.removeprefix("_")] for name in _SAVED} | _UNLINKED)
        posterior._labels = export.Labels.from_saved(state["labels"])
        posterior._loos = {
            terms: Loo(*(loo[field.name] for field in fields(Loo))) for terms, loo in state["loos"].items()
        }
        return posterior

    def __repr__(self) -> str:
        return (
            f"<Posterior of {', '.join(self.shapes)}: {self.num_chains:,} chains of {self.num_draws:,} "
            f"draws, {self.precision} on {self.device}, {len(self.warnings)} warnings>"
        )
