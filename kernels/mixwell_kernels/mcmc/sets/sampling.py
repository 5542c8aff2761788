"""Samples the data sets of one group: together where it can, and else each by itself."""

from collections.abc import Sequence

import torch

from mixwell_kernels.density.precision import likely_dtype
from mixwell_kernels.errors import CheckCancelled, InputError
from mixwell_kernels.mcmc import advice
from mixwell_kernels.mcmc.kinds import chains_class
from mixwell_kernels.mcmc.sets.cohort import Cohort
from mixwell_kernels.mcmc.sets.entries import DataSet, seeds_of
from mixwell_kernels.mcmc.sets.fits import Sampled, fits_of
from mixwell_kernels.mcmc.sets.host_turns import HostTurns
from mixwell_kernels.mcmc.sets.other_modes import search_for_modes
from mixwell_kernels.mcmc.sets.plan import Fit, Plan
from mixwell_kernels.mcmc.sets.template import Template
from mixwell_kernels.mcmc.sets.warm_up import warm_up
from mixwell_kernels.mcmc.trace import COLUMN
from mixwell_kernels.runtime import Backend

_MOST_SETS = {True: 256, False: 8}  # in a cohort, on a GPU and on the CPU
_ELEMENTS = {True: 1 << 25, False: 1 << 22}  # of its draws, or of its data
_WARNED_ERROR = 10  # tolerances of float32, where that was asked for
_ROUNDING = "float32 misjudges the density near the chains, so draws may be biased. Use precision='auto'."


def cohort_room(template: Template, plan: Plan) -> int:
    model, gpu = template.target.model, template.backend.gpu
    reported = sum(model.variables[name].size for name in model.chosen_variables(plan.variables))
    draws = plan.chains * max(plan.draws, plan.warmup // 2) * (max(template.target.dim, reported) + 4)
    data = template.inner.code(template.team, gpu).table_bytes // 2
    return max(1, min(_MOST_SETS[gpu], _ELEMENTS[gpu] // max(draws, data)))


def sample_together(
    template: Template, sets: Sequence[DataSet], plan: Plan, turns: HostTurns, check_cancelled: CheckCancelled
) -> list[Fit | InputError]:
    """At most `cohort_room` of them. One that float32 misjudges is sampled again in float64. One with no easy
    start is left to the wider search of its own chains, which also explains a refusal."""
    data = {
        node: torch.stack([each.data[name] for each in sets]).double()
        for name, node in template.nodes.items()
    }
    pending, results = template.has_right_indices(data).nonzero()[:, 0].tolist(), {}
    room, zero = cohort_room(template, plan), torch.zeros(template.target.dim)
    for dtype in dict.fromkeys([likely_dtype(plan.precision, template.backend), torch.float64]):
        while pending:
            members = [sets[at] for at in pending]
            own = data if len(members) == len(sets) else {node: x[pending] for node, x in data.items()}
            # Hashing the data and laying out their tables are long steps, which need no turn.
            seeds = seeds_of(list(own.values()), plan.seed)
            cohort = Cohort(template, plan, own, seeds, room, dtype, turns, check_cancelled)
            origins = torch.stack([zero if each.start is None else each.start for each in members])
            with turns.taken():
                if (started := cohort.start(origins)).all():
                    fits = _sample(cohort, members, seeds)
                    results.update({at: fit for at, fit in zip(pending, fits, strict=True) if fit})
                    pending = [at for at in pending if at not in results]
                    break
            pending = [at for at, is_started in zip(pending, started.tolist(), strict=True) if is_started]
    return [
        results.get(at) or sample_alone(each, plan, template.backend, check_cancelled)
        for at, each in enumerate(sets)
    ]


def _sample(cohort: Cohort, sets: Sequence[DataSet], seeds: list[int]) -> list[Fit | None]:
    """None for those that need float64."""
    plan, template, count = cohort.plan, cohort.template, cohort.sets
    model, standardization = template.target.model, template.standardization
    warm_up(cohort)
    trace = cohort.advance(
        plan.sampler.with_halvings(plan.sampler.halving_limit * cohort.warmed_up), plan.draws
    )
    assert trace.draws is not None and trace.statistics is not None
    errors = cohort.float32_errors().tolist() if cohort.dtype == torch.float32 else [0.0] * count
    shape = count, plan.chains, plan.draws
    findings = search_for_modes(cohort, trace)
    points, log_jacobians = cohort.to_user(trace.draws.view(count, -1, template.target.dim).double())
    statistics = trace.statistics.view(count, plan.chains * plan.draws, -1)
    statistics[..., COLUMN["lp"]] -= log_jacobians
    names = model.chosen_variables(plan.variables)
    nodes = [model.variables[name] for name in names]
    values = [x.to(cohort.dtype).unflatten(1, shape[1:]) for x in cohort.interpret(nodes, points)]
    tried = cohort.interpret(nodes, advice.trial_points(template.target.dim).to(points).expand(count, -1, -1))
    is_forced, tuned = plan.precision == "float32", cohort.tuned.cpu()

    sampled = Sampled(
        values=dict(zip(names, values, strict=True)),
        statistics=statistics.view(*shape, -1),
        varies=advice.varying_rows(model, names, tried),
        path="fused",
        seeds=seeds,
        reparameterized=[standardization.names(tuned[at]) if standardization else [] for at in range(count)],
        warnings=[
            [_ROUNDING] * (error > _WARNED_ERROR)
            + ([found.missed.chain_warning()] if found.missed else [])
            + advice.solver_warnings(failed)
            for error, found, failed in zip(errors, findings, cohort.failed_solves, strict=True)
        ],
        modes=[found.modes for found in findings],
    )
    fits = fits_of(sampled, sets, model, plan)
    return [fit if error <= 1 or is_forced else None for fit, error in zip(fits, errors, strict=True)]


def sample_alone(
    each: DataSet, plan: Plan, backend: Backend, check_cancelled: CheckCancelled
) -> Fit | InputError:
    """As a call of its own would."""
    try:
        target, seed = each.spec.build(), each.seed(plan.seed)
        names = target.model.chosen_variables(plan.variables)
        chains = chains_class(plan.sampler).create(
            target, backend, plan.chains, plan.sampler, seed, None, plan.precision
        )
        if each.group.probe and not each.group.per_set:
            each.group.probe.verify(chains.user_density())
        for _ in chains.warm_up(plan.warmup):
            check_cancelled()
        blocks, statistics, failed_solves = [], [], 0
        for trace in chains.advance(plan.draws, 1):
            check_cancelled()
            failed_solves += trace.failed_solves
            if trace.draws is not None and trace.statistics is not None:
                blocks.append(trace.draws)
                statistics.append(trace.statistics)
    except InputError as error:
        return error
    state, values = chains.state, target.outputs(names, torch.cat(blocks, 1)[None])
    sampled = Sampled(
        values=dict(zip(names, values, strict=True)),
        statistics=torch.cat(statistics, 1)[None],
        varies=advice.varying_rows(
            target.model, names, target.outputs(names, advice.trial_points(target.dim))
        ),
        path=f"{state.path}+alone",
        seeds=[seed],
        reparameterized=[state.reparameterized],
        warnings=[state.warnings + chains.precision_warnings() + advice.solver_warnings(failed_solves)],
        log_evidences=state.log_evidences,
        modes=[state.modes],
    )
    return fits_of(sampled, [each], target.model, plan)[0]
