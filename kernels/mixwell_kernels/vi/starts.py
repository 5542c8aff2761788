"""First approximations: a narrow Gaussian at a starting point, and for a mixture, a search for modes."""

import math

import numpy as np
import torch
from numpy.random import Generator

from mixwell_kernels.density.base import Density
from mixwell_kernels.density.modes.search import Known, find_peaks, finished
from mixwell_kernels.density.spread import spread_of
from mixwell_kernels.errors import InputError
from mixwell_kernels.importance.proposal import Proposal
from mixwell_kernels.vi.ascent import climb
from mixwell_kernels.vi.direction import Pair
from mixwell_kernels.vi.evaluator import Evaluator
from mixwell_kernels.vi.family import Approximation, Array
from mixwell_kernels.vi.objective import Evaluation, Objective

_FIRST_DEVIATIONS = (0.1, 1e-2, 1e-4, 1e-6, 1e-9, 1e-12)
_SHRINKS = (1.0, 0.1, 1e-2, 1e-4, 1e-6, 1e-9)
_FAR_BELOW = 100.0  # nats
_SEARCH_TOLERANCE = 0.01
_FIRST_SEARCH_STEPS, _SEARCH_STEPS = 300, 40
_STARTS, _STARTS_PER_COMPONENT = 16, 6
_SCREENED = 1024
_MOST_NEARBY, _NEARBY_ELEMENTS = 1 << 17, 1 << 21
_NEGLIGIBLE = 10.0  # nats below the best mode
_SAME, _APART = 1.0, 4.0  # standard deviations
_PROBES = 512


def narrow_start(objective: Objective, point: Array) -> Evaluation:
    """Narrowed until its draws are not far below the point: not past an overflow, nor out on a plateau.

    Its value is -inf if none has a finite ELBO.
    """
    tried = []
    for deviation in _FIRST_DEVIATIONS:
        at = objective(Approximation.around(point, np.full_like(point, deviation), objective.dense))
        tried.append(at)
        if at.peak - (at.value - at.approximation.entropy) < _FAR_BELOW + len(point):
            break
    return max(tried, key=lambda at: at.value)


def best_point(evaluator: Evaluator, points: torch.Tensor) -> Array:
    """Of random points, and the same ones drawn in, to where steep likelihoods have not yet saturated.

    The origin is often a saddle, so each step towards it must be paid for by a much higher density.
    """
    start = evaluator.density.target.start
    origin = 0 if start is None else evaluator.to_device(start)
    candidates = torch.cat([origin + (points - origin) * shrink for shrink in _SHRINKS])
    values, slopes = evaluator(candidates)
    heights = (values + 0 * slopes.sum(1)).nan_to_num(-math.inf, -math.inf).cpu().numpy()
    penalties = np.repeat(-np.log10(_SHRINKS) * _FAR_BELOW / 10, len(points))
    return candidates[int(np.argmax(heights - penalties))].cpu().numpy()


def no_start(evaluator: Evaluator, point: Array) -> InputError:
    nearby = torch.from_numpy(point + 1e-9 * np.random.default_rng(0).standard_normal((64, len(point))))
    worst = nearby[int((~evaluator(nearby)[0].isfinite()).byte().argmax())]
    cause = evaluator.density.target.model.explain(worst)
    return InputError(
        f"no Gaussian around the starting point has a finite ELBO: {cause}. Pass an init inside the support"
    )


def known_draws(density: Density, q: Approximation, seed: int) -> Known:
    """For the search for other modes."""
    points = Proposal(q.mixture(), density.backend).draw(seed, 0, _PROBES)[0]
    heights = density.evaluate(points)[0].nan_to_num(-math.inf, -math.inf)
    return Known(points.cpu().numpy(), heights.cpu().numpy(), np.sqrt(q.weights @ q.deviations**2))


def mixture_start(
    objective: Objective, points: Array, search: bool, count: int, random: Generator
) -> tuple[Approximation, list[str]]:
    """Fits one Gaussian from each of `points`, and with `search` from many more, and joins the best."""
    evaluator = objective.evaluator
    modes: list[Evaluation] = []
    for point in points:
        _add_mode(objective, point, modes, _FIRST_SEARCH_STEPS)
    if not modes:
        raise no_start(evaluator, points[0])
    if search:
        _search(objective, modes, count, random)
    modes.sort(key=lambda mode: -mode.value)
    distinct: list[Evaluation] = []
    for mode in modes:
        alone = all(max(_distances(mode.approximation, other.approximation)) > _SAME for other in distinct)
        if alone and mode.value > modes[0].value - _NEGLIGIBLE:
            distinct.append(mode)
    kept = [mode.approximation for mode in distinct[:count]]
    logits = np.array([mode.value - modes[0].value for mode in distinct])
    q = _together(distinct[:count])
    while len(q.logits) < count:
        q = _with_another_component(evaluator, q, random)
    left = [
        logit
        for mode, logit in zip(distinct[count:], logits[count:], strict=True)
        if all(min(_distances(mode.approximation, other)) > _APART for other in kept)
    ]
    share = np.exp(left).sum() / (np.exp(left).sum() + np.exp(logits[:count]).sum())
    if share < 0.01:
        return q, []
    return q, [
        f"The search found {count + len(left)} separate modes, and those left out hold about {share:.0%} "
        f"of the mass. Raise n_components to {count + len(left)}."
    ]


def _together(modes: list[Evaluation]) -> Approximation:
    """Each weighs what its ELBO says of its mass."""
    values = np.array([mode.value for mode in modes])
    means = np.concatenate([mode.approximation.means for mode in modes])
    scales = np.concatenate([mode.approximation.scales for mode in modes])
    return Approximation(means, scales, values - values.max())


def _search(objective: Objective, modes: list[Evaluation], count: int, random: Generator) -> None:
    """Climbs from the density's peaks, from random points, and from high ones that no known mode explains."""
    evaluator, first = objective.evaluator, modes[0].approximation
    density, seed = evaluator.density, int(random.integers(2**63))
    search = find_peaks(density, spread_of(density.target), known_draws(density, first, seed), seed, 0)
    for peak in finished(search, evaluator.check_cancelled)[: _STARTS_PER_COMPONENT * count]:
        if peak.reached:
            _add_mode(objective, peak.point, modes, _SEARCH_STEPS)
    for point in _scattered(evaluator, first, _STARTS + _STARTS_PER_COMPONENT * count, random):
        _add_mode(objective, point, modes, _SEARCH_STEPS)
    for _ in range(count + 1):
        known, best = len(modes), max(modes, key=lambda mode: mode.value)
        points = _scattered(evaluator, best.approximation, _SCREENED, random)
        on_device = evaluator.to_device(points)
        log_p = evaluator(on_device)[0]
        log_q = Proposal(_together(modes).mixture(), evaluator.density.backend).log_density(on_device)
        heights = torch.where(log_p - log_q > best.value + _NEGLIGIBLE, log_p, -math.inf).cpu().numpy()
        for place in np.argsort(-heights, kind="stable")[:_STARTS_PER_COMPONENT]:
            if heights[place] > -math.inf:
                _add_mode(objective, points[place], modes, _SEARCH_STEPS)
        if len(modes) == known:
            break
    if len(modes) < count:
        _search_nearby(objective, modes, random)


def _search_nearby(objective: Objective, modes: list[Evaluation], random: Generator) -> None:
    """A narrow mode beside a wide one rules a small basin, which only very many points can hit."""
    evaluator, best = objective.evaluator, max(modes, key=lambda mode: mode.value)
    q, count = best.approximation, min(_MOST_NEARBY, evaluator.rows, _NEARBY_ELEMENTS // evaluator.dim + 1)
    noise = random.standard_normal((count, evaluator.dim))
    noise *= random.uniform(3, 16, (count, 1)) / np.linalg.norm(noise, axis=1, keepdims=True)
    points = q.means + (noise @ q.scales[0].T if q.dense else noise * q.scales)
    on_device = evaluator.to_device(points)
    log_q = Proposal(_together(modes).mixture(), evaluator.density.backend).log_density(on_device)
    excess = (evaluator(on_device)[0] - log_q - best.value).cpu().numpy()
    for place in np.argsort(-excess, kind="stable")[:_STARTS_PER_COMPONENT]:
        if excess[place] > 1:
            _add_mode(objective, points[place], modes, _SEARCH_STEPS)


def _scattered(evaluator: Evaluator, mode: Approximation, count: int, random: Generator) -> Array:
    """A quarter each: where chains start; much further out; around a mode, in its own units; and on the
    line from that mode through the origin, where mirrored and shrunken modes lie."""
    quarter = count // 4
    usual = evaluator.density.target.initial_points(quarter, random)
    centre, noise = usual.mean(0), random.standard_normal(usual.shape)
    further = centre + (usual - centre) * np.resize([4.0, 20.0, 60.0], (quarter, 1))
    spread = noise @ mode.scales[0].T if mode.dense else noise * mode.scales
    around = mode.means + spread * np.resize([3.0, 10.0, 30.0], (quarter, 1))
    along = np.append([-1.0, 0.0], random.uniform(-3, 3, quarter - 2))[:, None] * mode.means + spread / 10
    return np.concatenate([usual, further, around, along])


def _add_mode(objective: Objective, point: Array, modes: list[Evaluation], steps: int) -> None:
    """Gives up as soon as the climb arrives at a known mode."""
    at = narrow_start(objective, point)
    history: list[Pair] = []
    for _ in range(steps if math.isfinite(at.value) else 0):
        step = climb(objective, at, history, _SEARCH_TOLERANCE)
        if step.at.approximation.runaway() is not None:
            break
        at, history = step.at, step.history
        near = (m for m in modes if max(_distances(at.approximation, m.approximation)) < _SAME)
        if any(at.value <= mode.value + 1 for mode in near):
            return
        if not step.rise or step.promised < _SEARCH_TOLERANCE:
            break
    if at.value > max((mode.value for mode in modes), default=-math.inf) - _NEGLIGIBLE:
        modes.append(at)


def _distances(first: Approximation, second: Approximation) -> list[float]:
    """Between two Gaussians' means, in the standard deviations of each."""
    gap = first.means[0] - second.means[0]
    whitened = (np.linalg.solve(q.scales[0], gap) if q.dense else gap / q.scales[0] for q in (first, second))
    return [float(np.linalg.norm(white)) for white in whitened]


def _with_another_component(evaluator: Evaluator, q: Approximation, random: Generator) -> Approximation:
    """A light one, towards the draw at which q falls furthest short of the target."""
    proposal = Proposal(q.mixture(), evaluator.density.backend)
    points, log_q = proposal.draw(int(random.integers(2**63)), 0, _PROBES)
    shortfalls = (evaluator(points)[0] - log_q).nan_to_num(-math.inf, -math.inf)
    point = points[shortfalls.argmax()].cpu().numpy()
    parent = int(np.square((point - q.means) / q.deviations).sum(1).argmin())
    gap = point - q.means[parent]
    distance = np.linalg.norm(np.linalg.solve(q.scales[parent], gap) if q.dense else gap / q.scales[parent])
    mean = q.means[parent] + gap * min(1, 1.5 / distance)
    return Approximation(
        np.concatenate([q.means, mean[None]]),
        np.concatenate([q.scales, 0.8 * q.scales[parent][None]]),
        np.append(q.logits, q.logits[parent] - 1),
    )
