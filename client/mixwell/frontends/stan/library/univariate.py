"""How a distribution of one number becomes Stan's functions: its density, CDFs, truncation and draws."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from mixwell.frontends.stan.library import arrays, special
from mixwell.frontends.stan.library.signatures import Builtin, Call, Family, Raggedness
from mixwell.frontends.stan.library.special import TRUE, log1mexp
from mixwell.frontends.stan.syntax import REAL, Type
from mixwell.modeling.tensors import Tensor, broadcast, known, where

Formula = Callable[..., Tensor]


def _finite(x: Tensor) -> Tensor:
    """A graph value that is not finite spoils the density by itself."""
    return np.isfinite(x) if known(x) else TRUE


@dataclass(frozen=True)
class Domain:
    """The values for which Stan does not throw."""

    rule: str
    holds: Callable[[Tensor], Tensor]
    is_int: bool = False


DOMAINS = {
    "number": Domain("a number", lambda x: ~np.isnan(x) if known(x) else TRUE),
    "finite": Domain("finite", _finite),
    "positive": Domain("positive and finite", lambda x: special.all_of(special.is_positive(x), _finite(x))),
    "nonnegative": Domain("at least 0", special.is_nonnegative),
    "probability": Domain("between 0 and 1", special.is_probability),
    "integer": Domain("an integer", lambda x: TRUE, is_int=True),
    "count": Domain("at least 0", lambda x: x >= 0, is_int=True),
    "binary": Domain("0 or 1", lambda x: special.both(x >= 0, x <= 1), is_int=True),
}


def require_domain(call: Call, role: str, domain: str, x: Tensor) -> None:
    call.require(DOMAINS[domain].holds(x), f"the {role} must be {DOMAINS[domain].rule}", x)


@dataclass(frozen=True)
class Univariate:
    """Each formula takes the outcome and the parameters, element by element."""

    name: str
    outcome: str  # a key of DOMAINS
    parameters: str  # such as "location:finite scale:positive"
    log_density: Formula
    draw: Callable[..., Any] | None  # of a generator, and parameters that all have the shape of the result
    log_cdf: Formula | None = None
    log_ccdf: Formula | None = None  # either follows from the other, if it is not given
    relation: tuple[str, Formula] | None = None  # a further rule on the parameters

    @property
    def is_discrete(self) -> bool:
        return DOMAINS[self.outcome].is_int

    @property
    def density_name(self) -> str:
        return f"{self.name}_lp{'m' if self.is_discrete else 'd'}f"

    @property
    def roles(self) -> list[list[str]]:
        return [each.split(":") for each in self.parameters.split()]

    def require_parameters(self, call: Call, parameters: Sequence[Tensor]) -> None:
        for (role, domain), x in zip(self.roles, parameters, strict=True):
            require_domain(call, role.replace("_", " "), domain, x)
        if self.relation:
            call.require(self.relation[1](*parameters), self.relation[0])

    def density(self, call: Call, y: Tensor, *parameters: Tensor) -> Tensor:
        require_domain(call, "outcome", self.outcome, y)
        self.require_parameters(call, parameters)
        return self.log_density(y, *parameters)

    def tail(self, y: Tensor, parameters: Sequence[Tensor], upper: bool) -> Tensor:
        """The log of the probability above `y`, or of that at and below it."""
        own, other = (self.log_ccdf, self.log_cdf) if upper else (self.log_cdf, self.log_ccdf)
        formula = own or (lambda *x: log1mexp(other(*x)))  # type: ignore[misc]
        ends = (0.0, -math.inf) if upper else (-math.inf, 0.0)
        if self.outcome in ("count", "binary"):
            below = y < 0
        elif known(y):
            below = y <= 0 if self.outcome in ("positive", "nonnegative", "probability") else y == -math.inf
        else:
            below = False
        above = (
            (y >= 1 if self.outcome in ("binary", "probability") else y == math.inf) if known(y) else False
        )
        return where(below, ends[0], where(above, ends[1], formula(y, *parameters)))

    def draws(self, call: Call, *parameters: Tensor) -> Tensor:
        assert self.draw
        parameters = tuple(arrays.aligned(call, parameters)) if parameters else ()
        self.require_parameters(call, parameters)
        valid = [
            DOMAINS[domain].holds(x) & np.isfinite(x)
            for (_, domain), x in zip(self.roles, parameters, strict=True)
        ]
        valid += [self.relation[1](*parameters)] if self.relation else []
        own = np.broadcast_shapes(*(x.shape[len(call.lanes) :] for x in parameters))
        good = np.broadcast_to(special.all_of(*valid), (*call.lanes, *own))
        if not parameters:
            return self.draw(call.random, good.shape)
        results = np.zeros(good.shape)
        results[good] = self.draw(call.random, *(np.broadcast_to(x, good.shape)[good] for x in parameters))
        call.require(
            np.abs(results) < (2.0**31 if self.is_discrete else math.inf), "the draw must not overflow"
        )
        return results


UNIVARIATES: dict[str, Univariate] = {}


def _pointwise(formula: Formula) -> Formula:
    def run(call: Call, *arguments: Tensor) -> Tensor:
        operands = arrays.aligned(call, arguments)
        shape = np.broadcast_shapes(*(x.shape for x in operands))
        terms = np.zeros(shape) if 0 in shape else broadcast(formula(call, *operands), shape)
        return arrays.expanded(terms, int(len(shape) == len(call.lanes)))

    return run


def define_univariate(family: Family, law: Univariate) -> None:
    UNIVARIATES[law.name] = law
    kinds = ["ints" if DOMAINS[x].is_int else "reals" for x in (law.outcome, *(x for _, x in law.roles))]
    signature, summed = f"{', '.join(kinds)} -> real", {"ragged": Raggedness.SUMS, "pointwise": True}
    family(law.density_name, signature, **summed)(_pointwise(law.density))

    def log_tail(upper: bool) -> Formula:
        def formula(call: Call, y: Tensor, *parameters: Tensor) -> Tensor:
            require_domain(
                call,
                "outcome",
                "integer" if law.is_discrete else law.outcome.replace("positive", "nonnegative"),
                y,
            )
            law.require_parameters(call, parameters)
            return law.tail(y, parameters, upper)

        return _pointwise(formula)

    if law.log_cdf or law.log_ccdf:
        lower = log_tail(upper=False)
        family(f"{law.name}_lcdf", signature, **summed)(lower)
        family(f"{law.name}_lccdf", signature, **summed)(log_tail(upper=True))
        family.define(
            f"{law.name}_cdf", signature, lambda call, *x: special.exp(arrays.total(lower(call, *x)))
        )
    if law.draw:
        result, scalars = "int" if law.is_discrete else "real", [kind[:-1] for kind in kinds[1:]]
        signatures = f"{', '.join(scalars)} -> {result}; {', '.join(kinds[1:])} -> {result}[]"
        family.define(f"{law.name}_rng", signatures, lambda call, *x: law.draws(call, *x))


def truncated(law: Univariate, has_lower: bool, has_upper: bool) -> Builtin:
    """The density of `y ~ law(...) T[lower, upper]`. Its last arguments are the bounds that there are."""

    def formula(call: Call, y: Tensor, *rest: Tensor) -> Tensor:
        parameters, bounds = rest[: len(law.roles)], rest[len(law.roles) :]
        inside = special.all_of(y >= bounds[0] if has_lower else TRUE, y <= bounds[-1] if has_upper else TRUE)
        call.require(inside, "the outcome must be within the truncation's bounds", y)
        below = bounds[0] - 1 if law.is_discrete else bounds[0]
        if not has_lower or not has_upper:
            mass = law.tail(below if has_lower else bounds[0], parameters, upper=has_lower)
        else:
            mass = special.log_diff_exp(*(law.tail(x, parameters, upper=False) for x in (bounds[1], below)))
        return law.density(call, y, *parameters) - mass

    def typing(types: Sequence[Type]) -> Type:
        return REAL

    return Builtin(law.density_name, typing, _pointwise(formula), ragged=Raggedness.SUMS, pointwise=True)
