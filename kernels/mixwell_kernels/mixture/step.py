"""Single updates of a mixture: one EM iteration, or one step of stepwise EM."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from mixwell_kernels.checks import check_finite, check_float, check_shape, check_tensor
from mixwell_kernels.gaussians.parameters import Mixture
from mixwell_kernels.mixture.engine import Engine, Rule, Watch, failure, unwatched
from mixwell_kernels.mixture.layout import Control, Records, Shape
from mixwell_kernels.mixture.options import check_reg_covar
from mixwell_kernels.mixture.rows import Rows


class EmStep(NamedTuple):
    means: torch.Tensor
    covariances: torch.Tensor
    log_weights: torch.Tensor
    log_likelihood: torch.Tensor  # the total, of the parameters before the step


def em_step(
    x: torch.Tensor,
    means: torch.Tensor,
    covariances: torch.Tensor,
    log_weights: torch.Tensor,
    reg_covar: float = 1e-4,
) -> EmStep:
    """One EM iteration of a full-covariance mixture, on the device and in the dtype of `x`.

    `x` is (rows, dim), `means` (components, dim) and `covariances` (components, dim, dim).
    `log_weights` need not be normalised. `reg_covar` is added to each new diagonal. A component that
    takes no rows keeps its mean and covariance, and gets a log weight of -inf. The call waits for the
    device, so that bad input raises.
    """
    check_tensor("x", x, "rows", "dim")
    check_shape("means", means, "components", x.shape[1])
    shape = Shape(len(means), x.shape[1], "full")
    check_shape("covariances", covariances, shape.components, shape.dim, shape.dim)
    check_shape("log_weights", log_weights, shape.components)
    for name, tensor in ("means", means), ("covariances", covariances), ("log_weights", log_weights):
        check_float(name, tensor, x)
    check_reg_covar(reg_covar)

    records = Records.zeros(shape, 1, x.device)
    new_weights, new_means, new_covariances = records.weights[0], records.means[0], records.covariances[0]
    new_weights.copy_(log_weights.detach().softmax(0, dtype=torch.float64))
    new_means.copy_(means.detach())
    new_covariances.copy_(covariances.detach())
    # The kernels notice every fault, so the inputs are searched only after one.
    rows = Rows(x.detach().contiguous(), None, len(x), len(x))
    engine = Engine.single(records, rows, Rule(reg_covar=reg_covar, closes=False))
    engine.run()
    if error := failure(engine.progress[0, Control.STATUS], reg_covar):
        check_finite("x", x)
        if not log_weights.softmax(0).isfinite().all():
            check_finite("log_weights", log_weights)
        Mixture.of(log_weights.softmax(0), means, covariances)
        raise error
    return EmStep(
        new_means.to(x.dtype).contiguous(),
        new_covariances.to(x.dtype).contiguous(),
        new_weights.log().to(x.dtype),
        x.new_full((), engine.progress[0, Control.LOG_LIKELIHOOD] * len(x)),
    )


@dataclass(frozen=True, eq=False)
class Update:
    mixture: Mixture
    log_likelihood: float  # the total, of the parameters before the update
    floored: NDArray[np.bool_]  # (components, dim)
    precision: torch.dtype
    path: str


class Stepper:
    """Makes updates on the same rows, for one thread at a time.

    It keeps the last one's buffers and launches, since setting them up leaves a GPU waiting.
    """

    def __init__(self, rows: Rows, device: torch.device) -> None:
        self.rows, self._device = rows, device
        self._last: _Setup | None = None

    @property
    def nbytes(self) -> int:
        """Of what it keeps on the device."""
        return self._last.engine.nbytes if self._last else 0

    def update(
        self,
        mixture: Mixture,
        reg_covar: float = 0.0,
        floors: torch.Tensor | None = None,
        step_size: float = 1.0,
        on_progress: Watch = unwatched,
    ) -> Update:
        """One EM iteration. With `step_size` < 1, the rows' statistics have only that share in the result.

        `floors` must not change afterwards.
        """
        check_reg_covar(reg_covar)
        self.rows.check_columns(mixture)
        key = mixture.components, mixture.covariance_type, reg_covar, step_size
        setup, self._last = self._last, None
        if setup and setup.key == key and setup.floors is floors:
            setup.host.assign(mixture)
            setup.engine.records.values.copy_(setup.host.values, non_blocking=True)
            setup.engine.restart()
        else:
            host = Records.on_host(mixture, self._device)
            records = Records(host.shape, host.values.to(self._device, non_blocking=True))
            moved = None if floors is None else floors.to(self._device, non_blocking=True)
            rule = Rule(reg_covar=reg_covar, floors=moved, step_size=step_size, closes=False)
            setup = _Setup(key, floors, Engine.single(records, self.rows, rule, host_records=host), host)
        engine, host = setup.engine, setup.host
        precision, engine.on_progress = engine.precision, on_progress
        engine.run()
        engine.on_progress = unwatched  # the caller's refers to its call
        status, log_likelihood = engine.progress[0, [Control.STATUS, Control.LOG_LIKELIHOOD]].tolist()
        if error := failure(status, reg_covar):
            raise error
        self._last = setup if engine.precision == precision else None
        log_likelihood *= self.rows.total_weight
        floored = host.host_field("floored") > 0
        return Update(host.host_mixture(), log_likelihood, floored, engine.precision, engine.path)


class _Setup(NamedTuple):
    key: tuple[int, str, float, float]
    floors: torch.Tensor | None
    engine: Engine
    host: Records
