"""Uses a mixture: densities, labels and responsibilities of rows, and new draws."""

from dataclasses import dataclass

import torch

from mixwell_kernels.checks import check_range, resolve_seed
from mixwell_kernels.gaussians.parameters import Mixture
from mixwell_kernels.mixture.engine import Engine, Rule, Watch, failure, unwatched
from mixwell_kernels.mixture.layout import Control, Records, Status
from mixwell_kernels.mixture.limits import MAX_DRAWS
from mixwell_kernels.mixture.rows import Rows
from mixwell_kernels.runtime import Program, backend_for, ceil_div

DRAW_PROGRAM = Program.of("mixture/draws.cu")


@dataclass(frozen=True, eq=False)
class Scores:
    """In the order of the rows as given. The tensors are on the host if the rows were streamed."""

    precision: torch.dtype
    path: str
    log_densities: torch.Tensor
    labels: torch.Tensor | None = None
    probabilities: torch.Tensor | None = None


def score(
    mixture: Mixture,
    rows: Rows,
    device: torch.device,
    labels: bool = False,
    probabilities: bool = False,
    on_progress: Watch = unwatched,
) -> Scores:
    """Each row's log density, and if asked its likeliest component and all its responsibilities."""
    rows.check_columns(mixture)
    engine = Engine.single(Records.of(mixture, 1, device), rows, Rule(), on_progress)
    streamed = engine.stack.streamed

    def outputs(count: int, on: torch.device) -> dict[str, torch.Tensor]:
        tensors = {"log_densities": torch.empty(count, dtype=torch.float64, device=on)}
        if labels:
            tensors["labels"] = torch.empty(count, dtype=torch.int64, device=on)
        if probabilities:
            tensors["probabilities"] = rows.values.new_empty(count, mixture.components, device=on)
        return tensors

    found = outputs(len(rows), torch.device("cpu") if streamed else device)
    while True:
        engine.read_progress()
        if engine.promote_to_float64():
            continue
        if error := failure(engine.progress[0, Control.STATUS]):
            raise error
        for segment, sweeps in engine.sweeps:
            x, _ = engine.stack.on_device(segment)
            part = outputs(len(x), device) if streamed else found
            for sweep in sweeps:
                engine.launch(sweep, x, **part)
            if streamed:
                for name, tensor in part.items():
                    found[name][segment] = tensor
                on_progress(0)
        if found["log_densities"].sum().isfinite():
            break
        # A row is so far from every component that its distances overflowed.
        engine.progress[0, Control.STATUS] = Status.IMPRECISE
        if engine.wide[0] and (error := failure(Status.OVERFLOWED)):
            raise error
        engine.promote_to_float64()

    if rows.order is not None:
        back = rows.order.argsort()
        found = {name: tensor[back.to(tensor.device)] for name, tensor in found.items()}
    return Scores(engine.precision, engine.path, **found)


def draw(
    mixture: Mixture, n: int, device: torch.device, seed: int | None = None
) -> tuple[torch.Tensor, torch.Tensor]:
    """`n` independent float64 draws, and the component that made each."""
    check_range("n", n, 1, MAX_DRAWS)
    backend = backend_for(device)
    cumulative = mixture.weights.cumsum(0)
    draws = torch.empty(n, mixture.dim, dtype=torch.float64, device=device)
    labels = torch.empty(n, dtype=torch.int64, device=device)
    threads, block_rows = (128, 128) if backend.gpu else (1, 4096)
    backend.kernel(DRAW_PROGRAM, "draw")(
        ceil_div(n, block_rows),
        threads,
        cumulative=(cumulative / cumulative[-1]).to(device),
        means=mixture.means.contiguous().to(device),
        scales=mixture.scales.to(device),
        draws=draws,
        labels=labels,
        rows=n,
        block_rows=block_rows,
        components=mixture.components,
        dim=mixture.dim,
        diagonal=mixture.diagonal,
        seed=resolve_seed(seed),
    )
    return draws, labels
