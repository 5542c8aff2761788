"""The job that samples each of many targets."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mixwell_kernels import InputError
from mixwell_kernels.density.probe import Probe
from mixwell_kernels.density.spec import TargetSpec
from mixwell_kernels.errors import CheckCancelled
from mixwell_kernels.mcmc.samplers import restore_sampler
from mixwell_kernels.mcmc.samplers.smc import Smc
from mixwell_kernels.mcmc.sets.batch import runs_alone, sample_batch
from mixwell_kernels.mcmc.sets.entries import DataSet, Group
from mixwell_kernels.mcmc.sets.plan import Fit, Plan
from mixwell_kernels.runtime import Backend, host_memory
from mixwell_server.base import metrics
from mixwell_server.jobs.work import Work
from mixwell_server.store import forms
from mixwell_server.store.forms import JSON, LIST, TUPLE, Attributes, Each, Nested, TensorDict, Via, fields_of

# Working memory on the CPU
_VALUE_BYTES = 56  # a float64 value of a draw, with its copies
_DRAW_BYTES = 400  # its statistics, and the diagnostics' work
_COHORTS = 2  # at once
_COHORT_BYTES = 256 << 20  # unless one entry takes more


def declared_shapes(spec: TargetSpec, kind: str) -> dict[str, list[int]]:
    """As a graph declares them, before it has been checked: of its variables, or of its likelihood terms."""
    nodes = spec.fields.get("nodes", [])
    named = (x for x in spec.fields.get(kind, []) if x[2:] in ([], ["likelihood"]) and 0 <= x[1] < len(nodes))
    return {name: nodes[number][3] for name, number, *_ in named}


def reported_values(spec: TargetSpec, variables: Sequence[str] = ()) -> int:
    """About how many a draw has, in these variables or in all."""
    if shapes := declared_shapes(spec, "variables"):
        return sum(math.prod(shapes[name]) for name in variables or shapes)
    # A mixture has one for each column of its means, and a regression for each of its X.
    return math.prod(
        next((spec.tensors[key].shape[-1:] for key in ("means", "x") if key in spec.tensors), ())
    )


def _copied(prefix: str) -> forms.Form:
    """A fit's tensors are views of those of its cohort."""
    return Via(
        TensorDict(prefix), dump=lambda named: {name: x.clone().contiguous() for name, x in named.items()}
    )


_PLAN = fields_of(Plan, sampler=Via(JSON, lambda sampler: sampler.saved(), restore_sampler), variables=TUPLE)
_PROBE = fields_of(
    Probe, forms.HOST_TENSOR, tolerance=JSON, loose_tolerance=JSON, variables=TensorDict("variables/")
)
_GROUP = fields_of(
    Group,
    spec=Nested(fields_of(TargetSpec, tensors=TensorDict("")), "target/"),
    per_set=TUPLE,
    probe=Nested(_PROBE, "probe/"),
    warnings=LIST,
)
_FIT = fields_of(
    Fit, summary=forms.COPIED_TENSOR, values=_copied("values/"), statistics=_copied("statistics/")
)


@dataclass(frozen=True)
class SampleBatch(Work[DataSet, Fit], kind="sample_batch"):
    """An entry's slices each have one row: its `Place`, its start or None, and then its own data."""

    plan: Plan
    groups: tuple[Group, ...]

    form = Attributes(
        {"plan": Nested(_PLAN), "groups": Each(_GROUP, "group-{}/")}, lambda **saved: SampleBatch(**saved)
    )
    result_form = Via(Nested(_FIT), key="fit")
    unit_label = "sample_batch"

    def __getstate__(self) -> dict[str, Any]:
        """A worker gets the groups that it needs with its data sets."""
        return {"plan": self.plan, "groups": ()}

    @property
    def seed(self) -> int:
        return self.plan.seed

    def first_turn_entries(self, gpu: bool) -> int:
        """Each group costs time in every turn, however few of its sets are in it."""
        return (1024 if gpu else 32) if all(group.per_set for group in self.groups) else 1

    def is_slow(self, prepared: DataSet, backend: Backend) -> bool:
        if prepared.group not in self._runs_alone:
            self._runs_alone[prepared.group] = runs_alone(prepared.group, self.plan, backend)
        return self._runs_alone[prepared.group]

    @functools.cached_property
    def _runs_alone(self) -> dict[Group, bool]:
        return {}

    def prepare(self, tensors: Sequence[Any]) -> DataSet:
        place, start, *data = tensors
        (group, probed, rows), start = place[0].tolist(), None if start is None else start[0]
        own = {name: x[0] for name, x in zip(self.groups[group].per_set, data, strict=True)}
        return DataSet(self.groups[group], self.groups[probed], own, rows, start)

    def nbytes(self, prepared: DataSet) -> int:
        return sum(x.nbytes for x in (prepared.data or prepared.group.spec.tensors).values())

    def compute(
        self, inputs: Sequence[DataSet], backend: Backend, check_cancelled: CheckCancelled
    ) -> list[Fit | InputError]:
        if not backend.gpu:
            self._require_working_memory(inputs)

        def between_launches() -> None:
            metrics.BATCH_LAUNCHES.inc()
            check_cancelled()

        results = sample_batch(inputs, self.plan, backend, between_launches)
        fits = [each for each in results if isinstance(each, Fit)]
        metrics.BATCH_FITS.inc(len(fits))
        metrics.DRAWS.inc(len(fits) * self.plan.chains * (self.plan.warmup + self.plan.draws))
        metrics.GRADIENTS.inc(sum(fit.steps for fit in fits))
        metrics.DIVERGENCES.inc(sum(fit.divergences for fit in fits))
        return results

    def _require_working_memory(self, inputs: Sequence[DataSet]) -> None:
        """A MemoryError has the turn halved, down to one entry, which is then refused."""
        plan, width = self.plan, max((reported_values(x.spec) for x in {x.group for x in inputs}), default=0)
        draws = plan.chains * max(plan.draws, plan.warmup // 2)
        one = draws * (_VALUE_BYTES * width + _DRAW_BYTES)
        if isinstance(plan.sampler, Smc):
            one += (plan.chains + 1) * (plan.sampler.particles or 0) * (_VALUE_BYTES * width + _DRAW_BYTES)
        needed = min(len(inputs) * one, _COHORTS * max(one, _COHORT_BYTES))
        if needed > host_memory.ALWAYS_FITS and (free := host_memory.free_if_short(needed)) is not None:
            raise MemoryError(
                f"sampling would take {needed / 2**30:,.2f} GiB, and {free / 2**30:,.2f} GiB is free"
            )

    def result_bytes(self, result: Fit) -> int:
        return sum(x.nbytes for x in (result.summary, *result.values.values(), *result.statistics.values()))

    def from_worker(self, result: Fit, path_suffix: str, device: str) -> Fit:
        return dataclasses.replace(result, path=result.path + path_suffix, device=device)


def places(group: int, probed: int, rows: Sequence[int]) -> torch.Tensor:
    """A row for each entry of a group: its group's number, that of the group with the probe, and its rows."""
    return torch.tensor([[group, probed, count] for count in rows])
