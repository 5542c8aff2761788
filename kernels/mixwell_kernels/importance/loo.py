"""Leave-one-out cross-validation by Pareto-smoothed importance sampling (Vehtari, Gelman and Gabry 2017).

The table of log-likelihoods, draws by observations, is never whole. An observation needs only its smallest
log-likelihoods, which are its largest weights, and two sums over the others. So the table is computed in
tiles: as a rule a few observations at all draws. Where a term's rows cannot be computed apart, as in a
time series, a tile has many observations at a few draws, and each observation keeps a running tail.
"""

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import torch

from mixwell_kernels.compiler import Interpreter, Node, element_name
from mixwell_kernels.errors import CheckCancelled, never_cancelled
from mixwell_kernels.importance.pareto import smooth_tails, tail_length, trusted_k
from mixwell_kernels.importance.term_rows import TermRows

# Float64 elements: of all that evaluating one tile holds, and of the running tails with the draws that wait
# to join them. The CPU's tiles are small enough to stay in its caches.
TILE_ELEMENTS = {"cuda": 1 << 26, "cpu": 1 << 21}
TAIL_ELEMENTS = {"cuda": 1 << 26, "cpu": 1 << 25}
_SMOOTHING_COPIES = 12  # of a tail, while it is fitted
_MERGING_COPIES = 4
_NAMED_OBSERVATIONS = 3
_ROUNDING = 1e-12


@dataclass(frozen=True)
class Loo:
    shapes: dict[str, tuple[int, ...]]  # of the terms
    elpd: float
    se: float
    p_eff: float
    pointwise: torch.Tensor  # (observations,): the terms in order, each row-major
    pareto_k: torch.Tensor
    warnings: list[str]


@dataclass(frozen=True)
class _Tiling:
    observations: int  # that go through all the draws together
    draws: int  # evaluated at once
    buffer: int  # log-likelihoods held for each observation
    elements: int  # held at once, at most


class LooPlan:
    """`efficiency` is the effective sample size over `draws`, the number of draws in all chains."""

    def __init__(
        self,
        terms: Mapping[str, Node],
        interpreter: Interpreter,
        draws: int,
        efficiency: float,
        device: torch.device,
    ) -> None:
        self._shapes = {name: node.shape for name, node in terms.items()}
        self._draws, self._device = draws, device
        self._kept = tail_length(draws, efficiency) + 1  # the tail and its cutoff
        self._terms = [(node, TermRows(node, interpreter)) for node in terms.values() if node.size]
        tiles = max(self._tiling(rows).elements for _, rows in self._terms)
        self.working_bytes = 8 * (tiles + 9 * sum(node.size for node in terms.values()))

    def run(self, positions: torch.Tensor, check_cancelled: CheckCancelled = never_cancelled) -> Loo:
        """At positions (draws, dim)."""

        def check() -> None:
            if positions.is_cuda:  # else all the work would be queued before a cancellation could stop it
                torch.cuda.current_stream(positions.device).synchronize()
            check_cancelled()

        results = [self._term(node, rows, positions, check) for node, rows in self._terms]
        pointwise, within_sample, pareto_k = torch.cat(results, 1).cpu()
        # A masked row has a log-likelihood of 0 at every draw. It keeps its place, and is no observation.
        pointwise[(pointwise.abs() <= _ROUNDING) & (within_sample.abs() <= _ROUNDING)] = 0
        counted = pointwise[pointwise != 0]
        elpd, se = float(pointwise.sum()), math.sqrt(float((counted - counted.mean()).square().sum()))
        warnings = _warnings(self._shapes, pointwise, pareto_k, self._draws)
        return Loo(self._shapes, elpd, se, float(within_sample.sum()) - elpd, pointwise, pareto_k, warnings)

    def _tiling(self, rows: TermRows) -> _Tiling:
        tile, tails = TILE_ELEMENTS[self._device.type], TAIL_ELEMENTS[self._device.type]
        # Take enough rows that the work which every group repeats is the smaller part.
        wanted = max(tile // self._draws, 4 * rows.fixed_elements) // rows.row_elements
        allowed = max(1, tails // min(self._draws, 2 * self._kept))
        observations = min(max(1, min(wanted, rows.count)) * rows.row_size, allowed)
        per_draw = rows.fixed_elements + max(1, observations // rows.row_size) * rows.row_elements
        draws = max(1, min(tile // per_draw, self._draws))
        buffer = min(self._draws, self._kept + max(draws, self._kept))
        scratch = min(tile, observations * max(_MERGING_COPIES * buffer, _SMOOTHING_COPIES * self._kept))
        return _Tiling(observations, draws, buffer, observations * buffer + max(draws * per_draw, scratch))

    def _term(
        self, term: Node, rows: TermRows, positions: torch.Tensor, check: CheckCancelled
    ) -> torch.Tensor:
        """The three results of `_Tails.finish`, for each element."""
        tiling = self._tiling(rows)
        results = positions.new_empty(3, term.size, dtype=torch.float64)
        for first, end in _groups(rows, tiling.observations):
            start, stop = first // rows.row_size, -(-end // rows.row_size)
            skipped = first - start * rows.row_size
            tails = _Tails(end - first, self._kept, tiling.buffer, self._device, check)
            for block in positions.split(tiling.draws):
                tails.add(rows.evaluate(block.double(), start, stop)[skipped : skipped + end - first])
            results[:, first:end] = tails.finish(self._draws)
            del tails  # before the next is made
        if rows.axis is None:
            return results
        others = [length for axis, length in enumerate(term.shape) if axis != rows.axis]
        return results.view(3, rows.count, *others).movedim(1, rows.axis + 1).flatten(1)


def _groups(rows: TermRows, most: int) -> Iterator[tuple[int, int]]:
    """Ranges of at most `most` elements: whole rows, or parts of one row."""
    size = rows.count * rows.row_size
    stride = max(1, most // rows.row_size) * rows.row_size
    for start in range(0, size, stride):
        stop = min(start + stride, size)
        for first in range(start, stop, most):
            yield first, min(first + most, stop)


class _Tails:
    """Each observation's `kept` smallest log-likelihoods so far, and sums over all the others."""

    def __init__(
        self, count: int, kept: int, buffer: int, device: torch.device, check: CheckCancelled
    ) -> None:
        self._kept, self._check, self._tile = kept, check, TILE_ELEMENTS[device.type]
        self._buffer = torch.empty(count, buffer, dtype=torch.float64, device=device)
        self._filled = 0
        self._merged = 0  # columns at the buffer's start that hold the tails, in ascending order
        self._log_likelihood_sum = self._buffer.new_full((count,), -math.inf)  # the log of a sum of densities
        self._body = self._buffer.new_zeros(count)  # the sum of the weights not kept, over the smallest kept

    def add(self, log_likelihoods: torch.Tensor) -> None:
        """(observations, draws)."""
        if self._filled + log_likelihoods.shape[1] > self._buffer.shape[1]:
            self._merge()
        self._buffer[:, self._filled : self._filled + log_likelihoods.shape[1]] = log_likelihoods
        self._filled += log_likelihoods.shape[1]
        self._check()

    def _slices(self, elements_each: int) -> Iterator[slice]:
        step = max(1, self._tile // elements_each)
        for first in range(0, len(self._buffer), step):
            yield slice(first, first + step)
            self._check()

    def _merge(self) -> None:
        for rows in self._slices(_MERGING_COPIES * self._filled):
            values, total, body = self._buffer[rows, : self._filled], self._log_likelihood_sum, self._body
            total[rows] = torch.logaddexp(total[rows], values[:, self._merged :].logsumexp(1))
            smallest = values.topk(self._kept, 1, largest=False).values
            cutoff = smallest[:, -1]
            if self._merged:
                body[rows] *= (cutoff - values[:, self._merged - 1]).exp()
            # Capped at the cutoff, each kept weight counts 1, so a huge one cannot round the others away.
            body[rows] += (cutoff[:, None] - values).clamp_(max=0).exp_().sum(1) - self._kept
            values[:, : self._kept] = smallest
        self._filled = self._merged = self._kept

    def finish(self, draws: int) -> torch.Tensor:
        """(3, observations): the log predictive density without each and with it, and the Pareto shape."""
        self._merge()
        results = self._buffer.new_empty(3, len(self._buffer))
        results[1] = self._log_likelihood_sum - math.log(draws)
        for rows in self._slices(_SMOOTHING_COPIES * self._kept):
            least, within_sample = self._buffer[rows, 0], results[1, rows]
            raw = least[:, None] - self._buffer[rows, : self._kept]  # log weights, over the largest
            smoothed, shape = smooth_tails(raw)
            weights = torch.logaddexp(smoothed.logsumexp(1), self._body[rows].clamp(min=0).log() + raw[:, -1])
            # A weight that smoothing leaves alone is the reciprocal of its density, so their product is 1.
            unchanged = raw.new_full((len(raw), 1), draws - self._kept).log()
            products = torch.cat([smoothed - raw, unchanged], 1).logsumexp(1)
            results[0, rows] = (least + products - weights).where(least != -math.inf, -math.inf)
            # An observation that no parameter affects, such as a masked one, has equal weights and no tail.
            constant = (within_sample - least).abs() / (1 + least.abs()) <= _ROUNDING
            results[2, rows] = shape.where(~constant, 0.0)
        return results


def _warnings(
    shapes: Mapping[str, tuple[int, ...]], pointwise: torch.Tensor, pareto_k: torch.Tensor, draws: int
) -> list[str]:
    def named(places: torch.Tensor) -> str:
        return ", ".join(_observation_name(shapes, int(place)) for place in places[:_NAMED_OBSERVATIONS])

    warnings, count, limit = [], int(pointwise.count_nonzero()), trusted_k(draws)
    finite = pointwise.isfinite()
    if len(broken := (~finite).nonzero()):
        warnings.append(
            f"The log-likelihood of {len(broken):,} of {count:,} observations (first {named(broken)}) is not "
            "finite at some draws, and so neither is elpd. Check the model's support against those data."
        )
    if doubtful := int(((pareto_k > limit) & finite).sum()):
        worst = pareto_k.where(finite, -math.inf).argsort(descending=True, stable=True)[:doubtful]
        remedy = "Take more draws" if limit < 0.7 else "Look for outliers or use a more robust likelihood"
        warnings.append(
            f"Pareto k is above {limit:.2f} for {doubtful:,} of {count:,} observations (worst "
            f"{named(worst)}; up to {float(pareto_k[worst[0]]):.2f}), so elpd is unreliable, and probably "
            f"too high. {remedy}, or refit without each of them."
        )
    if len(pointwise) == 1:
        warnings.append(
            "The likelihood has one element, so all the data are left out at once. If it is a sum over "
            "observations, have the model give them unsummed."
        )
    return warnings


def _observation_name(shapes: Mapping[str, tuple[int, ...]], place: int) -> str:
    for name, shape in shapes.items():
        if place < math.prod(shape):
            return element_name(name, shape, place)
        place -= math.prod(shape)
    raise IndexError(place)
