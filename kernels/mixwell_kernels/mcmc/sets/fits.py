"""Turns the draws of some data sets into their results."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import torch

from mixwell_kernels.compiler import Model
from mixwell_kernels.mcmc import advice
from mixwell_kernels.mcmc.diagnostics import COLUMNS, MIN_DRAWS, energy_fraction, summarize
from mixwell_kernels.mcmc.sets.entries import DataSet
from mixwell_kernels.mcmc.sets.plan import Fit, Plan
from mixwell_kernels.mcmc.smc.evidence import evidence_warnings
from mixwell_kernels.mcmc.trace import COLUMN, split_statistics
from mixwell_kernels.runtime.program import precision_name


@dataclass(frozen=True)
class Sampled:
    """Tensors and lists have an entry for each data set."""

    values: dict[str, torch.Tensor]  # (sets, chains, draws, ...)
    statistics: torch.Tensor  # (sets, chains, draws, columns)
    varies: torch.Tensor  # for each row of the summary; see `advice.summary_warnings`
    path: str
    seeds: Sequence[int]
    reparameterized: Sequence[list[str]]
    warnings: Sequence[list[str]]
    modes: Sequence[int]
    log_evidences: list[float] = field(default_factory=list)  # of SMC, which takes one set at a time


def fits_of(sampled: Sampled, sets: Sequence[DataSet], model: Model, plan: Plan) -> list[Fit]:
    statistics, particles = sampled.statistics, bool(sampled.log_evidences)
    joined = torch.cat([x.reshape(*x.shape[:3], -1) for x in sampled.values.values()], 3)
    tables, varies = _summaries(joined, particles), sampled.varies.cpu()
    is_deep = statistics[..., COLUMN["tree_depth"]] == (plan.sampler.depth_limit or math.inf)
    counted = [
        statistics[..., COLUMN["n_steps"]],
        statistics[..., COLUMN["diverging"]] * (not particles),
        is_deep,
    ]
    counts = torch.stack([x.sum((1, 2)).long() for x in counted], 1).tolist()
    doubtful = _doubtful(tables, statistics, plan.draws).tolist()
    values = {} if plan.summaries_only else {name: x.cpu() for name, x in sampled.values.items()}
    typed = split_statistics(statistics, plan.sampler.extra_statistics) if plan.keeps_statistics else {}
    typed = {name: x.cpu() for name, x in typed.items()}
    likelihoods = {name: node.shape for name, node in model.likelihoods().items()}
    padded, fits = {name: tuple(x.shape[3:]) for name, x in sampled.values.items()}, []
    for at, (each, (steps, divergences, depth_hits)) in enumerate(zip(sets, counts, strict=True)):
        shapes = {name: each.shape_of(name, shape) for name, shape in padded.items()}
        rows = _true_rows(padded, shapes)
        warnings = [*each.group.warnings, *sampled.warnings[at]]
        warnings += advice.sampler_warnings(
            plan.chains * plan.draws, divergences, depth_hits, plan.sampler.depth_limit
        )
        if particles:
            warnings += evidence_warnings(sampled.log_evidences)
        elif doubtful[at]:
            warnings += advice.chain_warnings(
                *(statistics[at, ..., COLUMN[name]] for name in ("lp", "energy"))
            )
        if doubtful[at]:
            named = advice.row_names(shapes)
            warnings += advice.summary_warnings(
                tables[at, rows], varies[at, rows], named, plan.draws, particles, sampled.modes[at]
            )
        fits.append(
            Fit(
                shapes=shapes,
                likelihood_shapes={name: each.shape_of(name, shape) for name, shape in likelihoods.items()},
                summary=tables[at, rows],
                chains=plan.chains,
                draws=plan.draws,
                seed=sampled.seeds[at],
                precision=precision_name(joined.dtype),
                path=sampled.path,
                steps=steps,
                divergences=divergences,
                warnings=warnings,
                reparameterized=sampled.reparameterized[at],
                log_evidences=sampled.log_evidences,
                values={
                    name: x[at][tuple(map(slice, [None, None, *shapes[name]]))] for name, x in values.items()
                },
                statistics={name: x[at] for name, x in typed.items()},
            )
        )
    return fits


def _summaries(joined: torch.Tensor, particles: bool) -> torch.Tensor:
    """The last bits depend on how many go at once. So they go singly, or are rounded as their draws are."""
    if not joined.is_cuda or joined.dtype == torch.float64 or len(joined) == 1:
        tables = torch.stack([summarize(each, particles) for each in joined])
    else:
        tables = summarize(joined.permute(1, 2, 0, 3).flatten(2), particles).view(
            len(joined), -1, len(COLUMNS)
        )
    return tables.to(joined.dtype).double()


def _doubtful(tables: torch.Tensor, statistics: torch.Tensor, draws: int) -> torch.Tensor:
    """A quick screen: no other data set has any of advice.py's warnings about chains or summaries."""
    column = dict(zip(COLUMNS, tables.unbind(2), strict=True))
    is_fine = (column["r_hat"] <= advice.r_hat_limit(draws)) & (
        column["ess_bulk"] >= advice.MIN_EFFECTIVE_SIZE
    )
    is_fine = (is_fine & (column["ess_tail"] >= advice.MIN_EFFECTIVE_SIZE)).all(1)
    if draws < MIN_DRAWS:
        return torch.ones_like(is_fine)
    heights, energies = (statistics[..., COLUMN[name]].flatten(0, 1) for name in ("lp", "energy"))
    moves = (energy_fraction(energies) >= advice.MIN_ENERGY_FRACTION) & (heights != heights[:, :1]).any(1)
    return ~(is_fine & moves.view(len(tables), -1).all(1).cpu())


def _true_rows(padded: dict[str, tuple[int, ...]], shapes: dict[str, list[int]]) -> torch.Tensor | slice:
    """Of a summary of the padded variables."""
    if all(tuple(shapes[name]) == shape for name, shape in padded.items()):
        return slice(None)
    masks = [np.zeros(shape, bool) for shape in padded.values()]
    for mask, shape in zip(masks, shapes.values(), strict=True):
        mask[tuple(map(slice, shape))] = True
    return torch.from_numpy(np.concatenate(masks, None))
