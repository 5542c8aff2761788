"""Variational fits on the server, and the calls that make them."""

import contextlib
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
from numpy.typing import NDArray

from mixwell import archive
from mixwell.errors import emit
from mixwell.export import Labels
from mixwell.modeling.afterwards import NOTHING_AFTERWARDS
from mixwell.modeling.targets import Target, encode_target
from mixwell.posterior import Posterior
from mixwell.progress import progress_bar, waiting
from mixwell.v1 import vi_pb2 as pb
from mixwell.wire.arguments import UINT32, Seed, as_count, as_seed, as_text, optional
from mixwell.wire.handles import Calls, Handle, no_server
from mixwell.wire.keywords import hinting
from mixwell.wire.transport import Transport

_SAVED = (
    "id", "family", "weights", "means", "scales", "elbo", "elbo_error", "elbo_trace", "steps", "pareto_k",
    "status", "converged", "seed", "device", "precision", "path", "warnings",
)  # fmt: skip


class ViFit(Handle):
    """A Gaussian, or a mixture, over a target's unconstrained coordinates. It stays until it is deleted.

    It serves as the `proposal` of importance sampling, and as the `init` of chains. Its attributes are
    those of this handle's last call.
    """

    def __init__(self, transport: Transport, fit_id: str, target: Target | None = None) -> None:
        super().__init__(transport, fit_id)
        self._target, self._labels = target, Labels() if target is None else target._labels()
        self._afterwards = NOTHING_AFTERWARDS if target is None else target._afterwards()

    def _read(self, message: pb.ViFit) -> Self:
        array = self._transport.array
        self.family: str = message.family
        self.weights, self.means, self.scales = map(array, (message.weights, message.means, message.scales))
        self.elbo: float = message.elbo
        self.elbo_error: float = message.elbo_error
        self.elbo_trace = array(message.elbo_trace)
        self.steps = len(self.elbo_trace) - 1
        self.pareto_k: float = message.pareto_k
        self.status: str = message.status
        self.converged = self.status == "converged"
        self.seed: int = message.seed
        ran = message.execution
        self.device, self.precision, self.path = ran.device, ran.precision, ran.path
        self.warnings = emit(message.warnings)
        return self

    def _refresh(self) -> Self:
        return self._read(self._transport.call(pb.GetViFitRequest(id=self.id)).fit)

    @property
    def covariances(self) -> NDArray[np.float64]:
        """Each component's: (components, dim, dim), or the variances (components, dim) of diagonal ones."""
        return self.scales @ self.scales.transpose(0, 2, 1) if self.scales.ndim == 3 else self.scales**2

    @property
    def mean(self) -> NDArray[np.float64]:
        """Of the whole fit, (dim,)."""
        return self.weights @ self.means

    @property
    def cov(self) -> NDArray[np.float64]:
        """Of the whole fit, (dim, dim)."""
        within, offsets = np.tensordot(self.weights, self.covariances, 1), self.means - self.mean
        return (within if within.ndim == 2 else np.diag(within)) + offsets.T * self.weights @ offsets

    def step(self, n: int = 1) -> Self:
        """Make up to `n` more steps. A fit that has stopped by itself makes none."""
        return self.resume(as_count("n", n, 0), progress=False)

    def resume(self, max_steps: int | None = None, *, progress: bool | None = None) -> Self:
        """Go on until the fit stops by itself, for at most `max_steps` (2,000). Ctrl-C keeps those made."""
        max_steps = optional(as_count, "max_steps", max_steps, 0)
        replies = self._transport.stream(pb.StepViFitRequest(id=self.id, max_steps=max_steps))
        try:
            with progress_bar("Fitting", None, progress) as update, contextlib.closing(replies):
                for reply in replies:
                    update(reply.steps, f"step {reply.steps:,}, ELBO {reply.elbo:.6g}")
        except KeyboardInterrupt:
            return self._refresh()
        return self._read(reply.fit)

    def sample(self, n: int = 1000, *, seed: Seed = None) -> Posterior:
        """`n` independent draws, constrained and by name, as one chain. They carry the fit's warnings."""
        request = pb.SampleViFitRequest(id=self.id, draws=as_count("n", n), seed=as_seed(seed))
        posterior = Posterior(self._transport, self._transport.call(request).draws_id, None, one_shot=True)
        posterior._labels, posterior._target = self._labels, self._target
        posterior._afterwards = self._afterwards
        posterior._describe()
        return posterior._deliver()

    def save(self, path: archive.FilePath) -> None:
        """Write the fit's parameters and report to a file, for `mixwell.load`."""
        archive.write(path, "vi_fit", self.__getstate__())

    @classmethod
    def _from_saved(cls, state: Mapping[str, Any]) -> Self:
        fit = cls.__new__(cls)
        fit.__setstate__(state)
        return fit

    def __getstate__(self) -> dict[str, Any]:
        """The attributes, with no tie to a server. While the server has the fit, its id still names it."""
        return {name: getattr(self, name) for name in _SAVED}

    def __setstate__(self, state: Mapping[str, Any]) -> None:
        remedy = "use mw.vi_fit(fit.id) while the server has the fit, or save fit.sample() beside it"
        ViFit.__init__(self, no_server(remedy), state["id"])
        vars(self).update({name: state[name] for name in _SAVED})

    def __copy__(self) -> Self:
        """Another handle on the same connection."""
        other = type(self).__new__(type(self))
        vars(other).update(vars(self))
        return other

    def __repr__(self) -> str:
        return (
            f"<ViFit {self.id}: {self.family}, {self.status} after {self.steps:,} steps, "
            f"ELBO {self.elbo:.6g}, k-hat {self.pareto_k:.2f}, {len(self.warnings)} warnings>"
        )


class ViCalls(Calls):
    @hinting
    def fit_vi(
        self,
        target: Target,
        family: str = "meanfield",
        n_components: int = 1,
        *,
        covariance_type: str | None = None,
        max_steps: int | None = None,
        init: Any = None,
        seed: Seed = None,
        progress: bool | None = None,
    ) -> ViFit:
        """Maximise the ELBO over a family: "meanfield", "fullrank", or a "mixture" of `n_components`.

        The fit stops by itself, or at `max_steps`. A mixture's `covariance_type` is "full" or "diag".
        `init` is an unconstrained point or a dict of constrained values; for a mixture, also several points.
        """
        budget = optional(as_count, "max_steps", max_steps, 0)
        with self._transport.sending() as send:
            with waiting("Tracing", progress):
                request = pb.CreateViFitRequest(
                    family=as_text("family", family),
                    n_components=as_count("n_components", n_components, 1, UINT32),
                    covariance_type=optional(as_text, "covariance_type", covariance_type),
                    seed=as_seed(seed),
                    target=encode_target("target", target, send),
                    init=send.optional(
                        "init", target._unconstrain(init) if isinstance(init, Mapping) else init
                    ),
                )
            with waiting("Compiling", progress):
                fit = ViFit(self._transport, self._transport.call(request).resource.id, target)
        try:
            return fit.resume(budget, progress=progress)
        except BaseException:
            self._transport.release(fit.id)  # the caller never gets the handle
            raise

    def vi_fit(self, id: str) -> ViFit:
        """An existing fit, by its id."""
        return ViFit(self._transport, as_text("id", id))._refresh()
