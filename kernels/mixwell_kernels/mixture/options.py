"""What a caller may choose about a fit, and the defaults."""

import math
from dataclasses import dataclass

from mixwell_kernels.checks import check_range, resolve_seed
from mixwell_kernels.errors import InputError
from mixwell_kernels.gaussians.parameters import Mixture
from mixwell_kernels.mixture.layout import Shape
from mixwell_kernels.mixture.limits import MAX_CANDIDATES, MAX_ITERATIONS, MAX_STARTS
from mixwell_kernels.mixture.prior import Prior

_DEFAULT_STARTS = (4, 32)
_STARTS_WORK = 2e9  # instructions in one iteration of all the default starts
_LEAST_SAMPLE = 1 << 15


def check_reg_covar(reg_covar: float) -> None:
    if not 0 <= reg_covar < math.inf:
        raise InputError(f"reg_covar is {reg_covar}; it must be finite and not negative")


@dataclass(frozen=True, eq=False)
class FitOptions:
    """Every pairing of `n_components` and `covariance_types` is fitted, and the least BIC wins."""

    n_components: tuple[int, ...]
    covariance_types: tuple[str, ...] = ("full",)
    n_init: int | None = None
    max_iter: int = 1000
    tol: float = 1e-7  # on the change in the mean log-likelihood of a row
    reg_covar: float | None = None  # None: a floor in each column's own units
    seed: int = 0
    init: Mixture | None = None
    column_names: tuple[str, ...] = ()  # for messages
    prior: Prior | None = None  # with one, the fit is variational

    def __post_init__(self) -> None:
        for name, choices in ("n_components", self.n_components), ("covariance_type", self.covariance_types):
            if not choices:
                raise InputError(f"{name} is empty; give at least one value")
        models = len(self.n_components) * len(self.covariance_types)
        check_range("the number of models to compare", models, 1, MAX_CANDIDATES)
        if self.prior and models > 1:
            raise InputError(
                "a Bayesian mixture empties the components that it does not need, and is not chosen by BIC; "
                "give one covariance_type, and the largest n_components alone"
            )
        self.shapes(1)  # which checks each of them
        if self.n_init is not None:
            check_range("n_init", self.n_init, 1, MAX_STARTS)
        check_range("max_iter", self.max_iter, 0, MAX_ITERATIONS)
        if not 0 <= self.tol < math.inf:
            raise InputError(f"tol is {self.tol}; it must be finite and not negative")
        check_reg_covar(self.reg_covar or 0.0)
        resolve_seed(self.seed)
        if self.init is None:
            return
        count, kind = self.init.components, self.init.covariance_type
        if (self.n_components, self.covariance_types) != ((count,), (kind,)):
            raise InputError(
                f"init has {count} components with {kind} covariances; "
                "n_components and covariance_type must match it, or be left out"
            )
        if self.n_init not in (None, 1):
            raise InputError(f"n_init is {self.n_init}, but init is a single start; leave one of them out")

    def shapes(self, dim: int) -> list[Shape]:
        kinds, counts = dict.fromkeys(self.covariance_types), sorted(set(self.n_components))
        return [Shape(count, dim, kind) for kind in kinds for count in counts]

    def most_starts(self, shape: Shape, rows: int, sample_rows: int) -> int:
        """By default, many where they are cheap: in themselves, or beside the last stage over all rows."""
        if shape.components == 1 or self.init is not None:
            return 1
        least, most = _DEFAULT_STARTS
        affordable = max(_STARTS_WORK / (sample_rows * shape.row_cost), rows / sample_rows)
        return self.n_init or max(least, min(most, int(affordable)))

    def sample_rows(self, dim: int) -> int:
        """How many rows the starts compete on."""
        needs = (s.components * (256 if s.diagonal else max(256, 16 * dim)) for s in self.shapes(dim))
        return max(_LEAST_SAMPLE, *needs)
