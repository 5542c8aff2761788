"""Trains a variational autoencoder with Adam, an epoch at a time."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from mixwell_kernels.checks import check_range, resolve_seed
from mixwell_kernels.errors import CheckCancelled, InputError
from mixwell_kernels.runtime import backend_for
from mixwell_kernels.vae.bound import elbo
from mixwell_kernels.vae.coding import check_rows
from mixwell_kernels.vae.step import Packed, TrainingState, TrainingStep, parameter_count, row_values
from mixwell_kernels.vae.weights import VaeWeights

DEFAULT_BATCH_SIZE, DEFAULT_LEARNING_RATE = 128, 1e-3
MAX_BATCH_SIZE = 2**20
MAX_EPOCHS = 10**6
# Rows times parameters between pauses: about 30 ms. A step costs at least its launches.
GPU_PAUSE_WORK, CPU_PAUSE_WORK = 1 << 35, 1 << 29
_MAX_STEPS_BETWEEN_PAUSES = 512
_GENTLE_RATE = 0.003


@dataclass(frozen=True)
class Epoch:
    """Mean ELBOs in nats a row."""

    elbo: float  # of the training rows, each at the weights that its step began with
    validation_elbo: float | None  # at the epoch's last weights


def training_bytes(weights: VaeWeights, rows: int, batch_size: int) -> int:
    """The device memory that training needs besides the data: the working copy, and two more states."""
    values = 10 * parameter_count(weights.sizes) + (min(batch_size, rows) + 3) * row_values(weights.sizes)
    return values * weights.dtype.itemsize + 8 * rows


def shuffled(seed: int, epoch: int, rows: int) -> Tensor:
    """An epoch's order, which is the same on every device."""
    return torch.from_numpy(np.random.Generator(np.random.Philox([seed, epoch])).permutation(rows))


class Trainer:
    """Maximises the mean ELBO of shuffled batches of `x`, starting from `state`.

    Random numbers are addressed by the state's own counts of steps and epochs, so with one seed it does
    not matter how epochs are split between trainers. `state` is always that of the last whole epoch.
    `check_cancelled` is called within a long validation, and may raise to stop it.
    """

    def __init__(
        self,
        state: TrainingState,
        x: Tensor,
        *,
        validation: Tensor | None = None,
        batch_size: int = DEFAULT_BATCH_SIZE,
        learning_rate: float = DEFAULT_LEARNING_RATE,
        seed: int | None = None,
        check_cancelled: CheckCancelled | None = None,
    ) -> None:
        check_range("batch_size", batch_size, 1, MAX_BATCH_SIZE)
        if not 0 < learning_rate < math.inf:
            raise InputError(
                f"learning_rate is {learning_rate}; it must be positive and finite, such as 0.001"
            )
        check_rows("X", state.weights, x)
        if validation is not None:
            check_rows("validation", state.weights, validation)
        self.state, self.seed = state, resolve_seed(seed)
        self.history: list[Epoch] = []
        self.diverged = False
        self._backend, self._validation, self._check = backend_for(x.device), validation, check_cancelled
        self._rows, self._batch_size = len(x), min(batch_size, len(x))
        self._packed = Packed(state)
        x = x.detach().contiguous()
        self._step = TrainingStep(self._packed, x, self._batch_size, learning_rate, self.seed, state.steps)
        self._between_epochs = True
        self._final_batch = x[:DEFAULT_BATCH_SIZE] if learning_rate > _GENTLE_RATE else None
        self.path = "fused" if self._step.fused else "batched"

    def run(self, epochs: int) -> Iterator[int]:
        """Pauses after each epoch, and every 30 ms or so, to yield the rows trained on since the last pause.

        An epoch that ends with anything not finite is dropped, and ends the run with `diverged` set.
        """
        check_range("epochs", epochs, 1, MAX_EPOCHS)
        if not self._between_epochs:
            raise InputError("this trainer stopped inside an epoch; make a new one from its state")
        budget = GPU_PAUSE_WORK if self._backend.gpu else CPU_PAUSE_WORK
        burst = max(1, min(budget // self._step.work, _MAX_STEPS_BETWEEN_PAUSES))
        steps = -(-self._rows // self._batch_size)
        for _ in range(epochs):
            self._between_epochs = False
            self._step.order.copy_(shuffled(self.seed, self.state.epochs, self._rows))
            self._step.losses.zero_()
            for first in range(0, steps, burst):
                if first:
                    self._backend.synchronize()
                    yield burst * self._batch_size
                for _ in range(min(burst, steps - first)):
                    self._step()
            state = self._packed.state(self.state.steps + steps, self.state.epochs + 1)
            epoch = self._assess(state.weights)
            if epoch is None:
                self.diverged = True
                return
            self.history.append(epoch)
            self.state, self._between_epochs = state, True
            yield self._rows - first * self._batch_size

    def _assess(self, weights: VaeWeights) -> Epoch | None:
        figures = [self._step.losses.sum() / -self._rows, self._packed.values.sum().double()]
        if (x := self._validation) is not None:
            bounds = elbo(weights, x, seed=self.seed, validate=False, between_batches=self._check).elbo
            figures.append(bounds.mean(dtype=torch.float64))
        values = torch.stack(figures).tolist()
        if not all(map(math.isfinite, values)):
            return None
        return Epoch(values[0], None if self._validation is None else values[2])

    def final_elbo(self) -> float | None:
        """Of one batch, at `state`: no epoch's own ELBO shows what its last step did.

        None at learning rates too low for one step to ruin the weights.
        """
        if self._final_batch is None:
            return None
        bounds = elbo(self.state.weights, self._final_batch, seed=self.seed, validate=False).elbo
        return float(bounds.mean(dtype=torch.float64).nan_to_num(-math.inf, -math.inf, -math.inf))


def training_warnings(
    weights: VaeWeights, history: Sequence[Epoch], diverged: bool, final_elbo: float | None = None
) -> list[str]:
    """What a run's epochs say about it."""
    found, (input_dim, _, latent_dim) = [], weights.sizes
    if diverged:
        found.append(
            f"Training diverged in epoch {len(history) + 1:,} of this call, so the VAE is as it was before "
            "that epoch. Lower learning_rate."
        )
    if not history:
        return found
    # Guessing one half for every value loses only 0.69 nats on each.
    last = min(history[-1].elbo, 0 if final_elbo is None else final_elbo)
    if last < -2 * (input_dim + latent_dim):
        found.append(
            f"The training ELBO is {last:.4g}, far worse than an untrained network's. Start "
            "again with a lower learning_rate."
        )
    held_out = [epoch.validation_elbo for epoch in history if epoch.validation_elbo is not None]
    peak = max(held_out, default=0)
    # The curve is noisy, so the fall has to last.
    if held_out and max(held_out[-3:]) < peak - max(1, 0.02 * abs(peak)):
        found.append(
            f"The validation ELBO peaked at {peak:.4g} in epoch {held_out.index(peak) + 1:,} "
            f"of this call, and ended at {held_out[-1]:.4g}. Train for fewer epochs, on more rows, or with a "
            "lower learning_rate."
        )
    return found
