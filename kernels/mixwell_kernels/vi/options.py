"""What a fit is asked for, and how many draws it may use."""

from dataclasses import dataclass

from mixwell_kernels.checks import check_range
from mixwell_kernels.errors import InputError, LimitError
from mixwell_kernels.vi.objective import MAX_CURVATURE_DIM

FAMILIES = ("meanfield", "fullrank", "mixture")
MAX_COMPONENTS = 64
MAX_FULL_DIM = 1024
DEFAULT_STEPS, MAX_STEPS = 2000, 100_000  # in one call
MAX_ELEMENTS = 1 << 26  # components^2 x dim x draws, at which a fit stops adding draws
GROWTH = 4  # of the draws, from one stage to the next
_MOST_DRAWS = 1 << 16


@dataclass(frozen=True)
class Options:
    family: str = "meanfield"
    components: int = 1
    covariance_type: str = ""  # of a mixture's components: "full" (also if empty) or "diag"

    def __post_init__(self) -> None:
        if self.family not in FAMILIES:
            raise InputError(f"family is {self.family[:80]!r}; use one of {FAMILIES}")
        check_range("n_components", self.components, 1, MAX_COMPONENTS)
        if self.covariance_type not in ("", "full", "diag"):
            raise InputError(f"covariance_type is {self.covariance_type[:80]!r}; use 'full' or 'diag'")
        if self.family != "mixture" and (self.components > 1 or self.covariance_type):
            name = "n_components" if self.components > 1 else "covariance_type"
            raise InputError(
                f"{name} applies to a mixture, but family is {self.family!r}; use family='mixture'"
            )

    @property
    def dense(self) -> bool:
        return self.family != "meanfield" and self.covariance_type != "diag"

    def draw_counts(self, dim: int) -> list[int]:
        """Each component's draws in each stage. Refuses a family that is too large for the model."""
        if self.dense and dim > MAX_FULL_DIM:
            raise LimitError(
                f"the target has {dim:,} coordinates, past the limit of {MAX_FULL_DIM:,} for full "
                "covariances; use family='meanfield', or a mixture with covariance_type='diag'"
            )
        first = 64 if self.components == 1 else 256
        if self.dense or dim <= MAX_CURVATURE_DIM:
            first = max(first, 4 * dim)
        most = min(_MOST_DRAWS, MAX_ELEMENTS // (self.components**2 * dim))
        if first * GROWTH > most:
            raise LimitError(
                f"n_components is {self.components}, too many for {dim:,} coordinates: n_components^2 x "
                f"dim x {first * GROWTH:,} draws is past the limit of {MAX_ELEMENTS:,}; use fewer components"
            )
        counts = [first]
        while counts[-1] * GROWTH <= most:
            counts.append(counts[-1] * GROWTH)
        return counts

    def working_bytes(self, dim: int, stage: int) -> int:
        return 48 * self.components**2 * dim * self.draw_counts(dim)[: stage + 1][-1]
