"""`Target`, a model that is not yet compiled, and the built-in ones. They need no torch on the client."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

from mixwell.errors import InvalidArgumentError
from mixwell.export import Labels
from mixwell.modeling.afterwards import NOTHING_AFTERWARDS, Afterwards
from mixwell.modeling.new_data import checked_copies
from mixwell.modeling.simulation import Simulator
from mixwell.modeling.supports import Real, Support, positive, unconstrain_all
from mixwell.v1 import graph_pb2, target_pb2
from mixwell.wire.arguments import as_array, as_number, as_text
from mixwell.wire.transport import Sender

# Computes a target's probe, which may take a second, on any thread. None if no point could be evaluated.
PendingProbe = Callable[[Sender], graph_pb2.Probe | None]


class Target(ABC):
    """A model that the server can compile and sample from."""

    def with_data(self, /, **data: Any) -> "Target":
        """The same model with other data, by name. This target stays as it is.

        The values are copied now, and checked when the new target is used. Data that are not named are
        shared with this target.
        """
        if data:
            raise InvalidArgumentError(
                f"with_data was given {next(iter(data))!r}, but a {type(self).__name__} has no named data; "
                "make a new target"
            )
        return self

    @abstractmethod
    def _target_message(self, send: Sender) -> target_pb2.Target: ...

    def _message_without_probe(self, send: Sender) -> tuple[target_pb2.Target, PendingProbe | None]:
        """A target whose probe is slow leaves it for later."""
        return self._target_message(send), None

    def _named_data(self) -> dict[str, Any]:
        """The data that `with_data` can replace, as they are now."""
        return {}

    def _simulator(self) -> Simulator | None:
        """A front end's, if its library can run the model forward. Ask `simulator_of`, which knows all."""
        return None

    def _range_warnings(self) -> list[str]:
        """See `Simulator.range_warnings`. They hold for a fit as for a prediction."""
        simulator = self._simulator()
        return simulator.range_warnings() if simulator else []

    def _functions(self) -> tuple[Any, ...]:
        """The user's own, which may read globals."""
        return ()

    def _labels(self) -> Labels:
        """Dims, coords and data for ArviZ, as of the last `_target_message`."""
        return Labels()

    def _afterwards(self) -> Afterwards:
        """What the client adds to the draws, as of the last `_target_message`."""
        return NOTHING_AFTERWARDS

    def _unconstrain(self, values: Mapping[str, Any]) -> Any:
        """Positions from constrained values by name. Gaussians and mixtures have the one vector "x"."""
        return unconstrain_all({"x": _vector("x", values)}, values)


def _vector(name: str, values: Mapping[str, Any]) -> Support:
    """As long as the value given for it: the server, which has the target's arrays, checks the length."""
    return Real(as_array(f"init[{name!r}]", values.get(name, ())).shape[-1:])


def encode_target(name: str, target: Any, send: Sender) -> target_pb2.Target:
    return as_target(name, target)._target_message(send)


def encode_target_without_probe(
    name: str, target: Any, send: Sender
) -> tuple[target_pb2.Target, PendingProbe | None]:
    """The probe can then be computed while the server compiles. With None, the message is complete."""
    return as_target(name, target)._message_without_probe(send)


def as_target(name: str, target: Any) -> Target:
    if not isinstance(target, Target):
        raise InvalidArgumentError(
            f"{name} is a {type(target).__name__}; pass a Gaussian, Mixture, Regression, Model or fitted "
            "GMM, or wrap another library's model with from_pymc, from_numpyro or from_stan"
        )
    return target


@dataclass(frozen=True, eq=False)
class Gaussian(Target):
    """A normal over "x". `cov` is None (identity), a vector of variances, or a matrix."""

    mean: Any
    cov: Any = None

    def with_data(self, /, **data: Any) -> "Gaussian":
        return replace(self, **checked_copies(data, ("mean", "cov"), "a Gaussian's fields"))

    def _target_message(self, send: Sender) -> target_pb2.Target:
        gaussian = target_pb2.GaussianTarget(mean=send("mean", self.mean), cov=send.optional("cov", self.cov))
        return target_pb2.Target(gaussian=gaussian)


@dataclass(frozen=True, eq=False)
class Mixture(Target):
    """A Gaussian mixture over "x", with parameters shaped as in scikit-learn."""

    weights: Any
    means: Any
    covariances: Any
    covariance_type: str = "full"

    def with_data(self, /, **data: Any) -> "Mixture":
        names = "weights", "means", "covariances", "covariance_type"
        return replace(self, **checked_copies(data, names, "a Mixture's fields"))

    def _target_message(self, send: Sender) -> target_pb2.Target:
        mixture = target_pb2.MixtureTarget(
            weights=send("weights", self.weights),
            means=send("means", self.means),
            covariances=send("covariances", self.covariances),
            covariance_type=as_text("covariance_type", self.covariance_type),
        )
        return target_pb2.Target(mixture=mixture)


@dataclass(frozen=True, eq=False)
class Regression(Target):
    """The posterior of "beta", with Normal(0, prior_scale) priors. `X` is used as given, with no intercept.

    `family` is "bernoulli" (logit link), "poisson" (log link) or "normal", which adds "sigma" with a
    HalfNormal(sigma_scale) prior.
    """

    X: Any
    y: Any
    family: str = "bernoulli"
    prior_scale: float = 5.0
    sigma_scale: float = 5.0

    def with_data(self, /, **data: Any) -> "Regression":
        return replace(self, **checked_copies(data, ("X", "y"), "a Regression's data"))

    def _named_data(self) -> dict[str, Any]:
        return {"X": self.X, "y": self.y}

    def _target_message(self, send: Sender) -> target_pb2.Target:
        regression = target_pb2.RegressionTarget(
            x=send("X", self.X),
            y=send("y", self.y),
            family=as_text("family", self.family),
            prior_scale=as_number("prior_scale", self.prior_scale),
            sigma_scale=as_number("sigma_scale", self.sigma_scale),
        )
        return target_pb2.Target(regression=regression)

    def _unconstrain(self, values: Mapping[str, Any]) -> Any:
        noise = {"sigma": positive()} if self.family == "normal" else {}
        columns = self.X.shape if hasattr(self.X, "shape") else as_array("X", self.X).shape
        beta = _vector("beta", values) if "beta" in values else Real(tuple(columns[1:2]))
        return unconstrain_all({"beta": beta, **noise}, values)
