"""The job that samples each of many targets."""

import dataclasses
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from mixwell_kernels import InputError
from mixwell_kernels.density.probe import Probe
from mixwell_kernels.density.spec import TargetSpec
from mixwell_kernels.errors import CheckCancelled
from mixwell_kernels.mcmc.samplers import restore_sampler
from mixwell_kernels.mcmc.sets.batch import sample_batch
from mixwell_kernels.mcmc.sets.entries import DataSet, Group
from mixwell_kernels.mcmc.sets.plan import Fit, Plan
from mixwell_kernels.runtime import Backend
from mixwell_server.base import metrics
from mixwell_server.jobs.work import Work
from mixwell_server.store import forms
from mixwell_server.store.forms import JSON, LIST, TUPLE, Attributes, Each, Nested, TensorDict, Via, fields_of


def _copied(prefix: str) -> forms.Form:
    """A fit's tensors are views of those of its cohort."""
    return Via(
        TensorDict(prefix), dump=lambda named: {name: x.clone().contiguous() for name, x in named.items()}
    )


_PLAN = fields_of(Plan, sampler=Via(JSON, lambda sampler: sampler.saved(), restore_sampler), variables=TUPLE)
_GROUP = fields_of(
    Group,
    spec=Nested(fields_of(TargetSpec, tensors=TensorDict("")), "target/"),
    per_set=TUPLE,
    probe=Nested(fields_of(Probe, forms.HOST_TENSOR, tolerance=JSON), "probe/"),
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
        results = sample_batch(inputs, self.plan, backend, check_cancelled)
        fits = [each for each in results if isinstance(each, Fit)]
        metrics.BATCH_FITS.inc(len(fits))
        metrics.DRAWS.inc(len(fits) * self.plan.chains * (self.plan.warmup + self.plan.draws))
        metrics.GRADIENTS.inc(sum(fit.steps for fit in fits))
        metrics.DIVERGENCES.inc(sum(fit.divergences for fit in fits))
        return results

    def from_worker(self, result: Fit, path_suffix: str, device: str) -> Fit:
        return dataclasses.replace(result, path=result.path + path_suffix, device=device)


def places(group: int, probed: int, rows: Sequence[int]) -> torch.Tensor:
    """A row for each entry of a group: its group's number, that of the group with the probe, and its rows."""
    return torch.tensor([[group, probed, count] for count in rows])
