"""The call that samples many targets as one job."""

import contextlib
import gc
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any

from mixwell.calls.chains import Names
from mixwell.calls.jobs import Job, Result
from mixwell.calls.samplers import Sampler, encode_sampler
from mixwell.errors import InvalidArgumentError, MixwellError, emit
from mixwell.modeling.batches import TargetGroup, group_targets
from mixwell.modeling.fingerprint import fingerprints
from mixwell.modeling.targets import Target, encode_target
from mixwell.posterior import Posterior
from mixwell.progress import waiting
from mixwell.v1 import jobs_pb2 as pb
from mixwell.wire.arguments import UINT32, as_count, as_names, as_seed, as_text
from mixwell.wire.handles import Calls
from mixwell.wire.keywords import hinting
from mixwell.wire.transport import Sender

if TYPE_CHECKING:
    import pandas

_DEFERRED_THRESHOLD = 200  # collections of the middle generation before a full one; Python's own is 10


class SampleJob(Job):
    """A sampling job on the connection that submitted it, which knows the targets."""

    _range_warnings: Mapping[int, list[str]] = {}  # by entry

    def _read(self, entry: pb.JobResult, place: int) -> Result:
        if isinstance(result := super()._read(entry, place), Posterior):
            result.warnings += self._range_warnings.get(place, [])
        return result

    def summary(self, timeout: float | None = None, *, progress: bool | None = None) -> "pandas.DataFrame":
        frame = super().summary(timeout, progress=progress)
        if names := dict.fromkeys(name for each in self._afterwards.values() for name in each.names):
            emit([
                f"The job's summary lacks {', '.join(map(repr, names))}, which the client computes from the "
                "draws. Each entry of result() has them in its own summary, unless variables=[] kept none."
            ])  # fmt: skip
        return frame


class SampleBatchCalls(Calls):
    @hinting
    def submit_sample_batch(
        self,
        targets: Iterable[Target],
        chains: int | None = None,
        draws: int | None = None,
        warmup: int | None = None,
        sampler: Sampler | None = None,
        variables: Names = None,
        seed: int | None = None,
        *,
        precision: str = "auto",
    ) -> Job:
        """Start sampling each target: by default 4 chains of 1,000 draws, after 500 iterations of warm-up.

        Targets that `with_data` made from one model run together. `variables` chooses what is kept and
        summarised; an empty list keeps no draws, and summarises everything.
        """
        if isinstance(targets, Target | str | Mapping) or not isinstance(targets, Iterable):
            raise InvalidArgumentError(
                f"targets is a single {type(targets).__name__}; pass a list of targets"
            )
        names, targets = as_names(variables), list(targets)
        request = pb.SubmitSampleBatchRequest(
            chains=0 if chains is None else as_count("chains", chains, 1, UINT32),
            draws=0 if draws is None else as_count("draws", draws),
            warmup=None if warmup is None else as_count("warmup", warmup, 0),
            sampler=encode_sampler(sampler),
            summaries_only=variables is not None and not names,
            seed=as_seed(seed),
            precision=as_text("precision", precision),
        )
        with _without_full_collections(), self._transport.sending() as send:
            with waiting("Tracing"):
                groups, errors = group_targets(targets)
                request.groups.extend(_encode_groups(groups, errors, send))
            request.refusals.update({place: str(error) for place, error in errors.items()})
            inputs = [errors.get(place, target) for place, target in enumerate(targets)]
            sent = [place for place in range(len(targets)) if place not in errors]
            afterwards = {place: targets[place]._afterwards().only(names) for place in sent}
            kept = (
                [name for each in afterwards.values() for name in each.for_server(names)] if sent else names
            )
            request.variables.extend(dict.fromkeys(kept))
            job = self._transport.call(request).job
        marks = dict(zip(sent, fingerprints(targets[place] for place in sent), strict=True))
        submitted = SampleJob(self._transport, job, targets=inputs, fingerprints=marks, afterwards=afterwards)
        submitted._range_warnings = {at: x for at in sent if (x := targets[at]._range_warnings())}
        if warned := submitted._range_warnings:
            emit([f"In {len(warned):,} of the targets, as in entry {min(warned)}, {warned[min(warned)][0]}"])
        return submitted


@contextlib.contextmanager
def _without_full_collections() -> Iterator[None]:
    """The objects made for many targets would start one, which takes 0.1 s or more once a modelling library
    is loaded. It can run later, while the server works."""
    young, middle, old = gc.get_threshold()
    gc.set_threshold(young, middle, max(old, _DEFERRED_THRESHOLD))
    try:
        yield
    finally:
        if old < _DEFERRED_THRESHOLD:  # else it is the user's, or another thread will put it back
            gc.set_threshold(young, middle, old)


def _encode_groups(
    groups: list[TargetGroup], errors: dict[int, MixwellError], send: Sender
) -> list[pb.TargetGroup]:
    """The entries of a group that cannot be sent, or whose probe's group cannot, join `errors`."""
    messages: dict[int, Any] = {}
    # The small ones first, since what does not fit in the request needs a call for each array.
    for number, group in sorted(enumerate(groups), key=lambda x: sum(y.nbytes for y in x[1].data.values())):
        try:
            messages[number] = _encode_group(group, send)
        except InvalidArgumentError as error:
            messages[number] = error
    for number, group in enumerate(groups):
        for outcome in messages[number], messages[number if group.probed_in is None else group.probed_in]:
            if isinstance(outcome, MixwellError):
                errors.update(dict.fromkeys(group.entries, outcome))
    kept = {
        number: at
        for at, number in enumerate(x for x, group in enumerate(groups) if group.entries[0] not in errors)
    }
    for number in kept:
        if (probed := groups[number].probed_in) is not None:
            messages[number].probed_in = kept[probed]
    return [messages[number] for number in kept]


def _encode_group(group: TargetGroup, send: Sender) -> pb.TargetGroup:
    message = pb.TargetGroup(
        entries=group.entries,
        target=encode_target("a target", group.target, send),
        capacity=group.capacity,
        rows=group.rows,
        row_axes=group.row_axes,
        starts=send.optional("starts", group.starts),
    )
    for name, stacked in group.data.items():
        message.data.add(name=name, tensor=send(name, stacked))
    return message
