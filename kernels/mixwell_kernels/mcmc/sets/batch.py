"""Samples any data sets: compiles and checks each of their groups, and runs cohorts side by side."""

import contextlib
import contextvars
import functools
import queue
import threading
from collections import OrderedDict, defaultdict
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

from mixwell_kernels.compiler.graph.interpret import DependsOnSetError
from mixwell_kernels.density.choice import compile_for_points
from mixwell_kernels.density.fused.sets import SetDensity
from mixwell_kernels.density.modes.climb import prepare_climb
from mixwell_kernels.density.precision import likely_dtype
from mixwell_kernels.errors import CheckCancelled, InputError
from mixwell_kernels.mcmc.chains import Chains
from mixwell_kernels.mcmc.drivers.fused import FusedDriver
from mixwell_kernels.mcmc.kinds import chains_class
from mixwell_kernels.mcmc.sets.entries import DataSet, Group
from mixwell_kernels.mcmc.sets.host_turns import HostTurns
from mixwell_kernels.mcmc.sets.plan import Fit, Plan
from mixwell_kernels.mcmc.sets.sampling import cohort_room, sample_alone, sample_together
from mixwell_kernels.mcmc.sets.template import MAX_CHAINS, Template
from mixwell_kernels.runtime import Backend, host_memory
from mixwell_kernels.runtime.host_threads import limit_own_cores

Result = Fit | InputError

_THREADS = {True: 8, False: 2}  # one's arithmetic on the host overlaps the others' launches
_THREADS_ON_HOST = {True: 1, False: 2}  # on the CPU that arithmetic is long enough to share between cores
_KEPT_TEMPLATES = 32
_templates: OrderedDict[Hashable, Template | None] = OrderedDict()  # for the next turns of a job
_lock = threading.Lock()


def _forget_templates() -> None:
    with _lock:
        _templates.clear()


host_memory.reclaimers.append(_forget_templates)


def sample_batch(
    sets: Sequence[DataSet], plan: Plan, backend: Backend, check_cancelled: CheckCancelled
) -> list[Result]:
    """No result depends on the other data sets."""
    places: dict[Group, list[int]] = defaultdict(list)
    for at, each in enumerate(sets):
        places[each.group].append(at)
    results: dict[int, Result] = {}
    templates: dict[Group, Template | InputError | None] = {}
    for group in dict.fromkeys([*(each.probed for each in sets), *places]):
        check_cancelled()
        try:
            templates[group] = shared = _template(group, plan, backend)
            if shared:
                _start_compiling(group, shared, plan)
        except InputError as error:
            templates[group] = error
    verdicts = {x: _verdict(x, templates[x], backend) for x in dict.fromkeys(each.probed for each in sets)}
    cohorts: list[tuple[Template, list[int]]] = []
    for group, own in places.items():
        template, verdict = templates[group], verdicts[sets[own[0]].probed]
        if isinstance(refusal := verdict if isinstance(verdict, InputError) else template, InputError):
            results |= dict.fromkeys(own, refusal)
        elif isinstance(template, Template) and verdict:
            room = cohort_room(template, plan)
            cohorts += [(template, own[first : first + room]) for first in range(0, len(own), room)]

    turns = HostTurns(_THREADS_ON_HOST[backend.gpu])

    def run(template: Template, own: list[int], check: CheckCancelled) -> None:
        fits = sample_together(template, [sets[at] for at in own], plan, turns, check)
        results.update(zip(own, fits, strict=True))

    _side_by_side([functools.partial(run, *cohort) for cohort in cohorts], backend, check_cancelled)
    return [
        results.get(at) or sample_alone(each, plan, backend, check_cancelled) for at, each in enumerate(sets)
    ]


def runs_alone(group: Group, plan: Plan, backend: Backend) -> bool:
    """Whether its data sets are known to need a run each."""
    try:
        return _template(group, plan, backend) is None
    except (InputError, MemoryError):  # sampling them meets it again, and deals with it
        return False


def _template(group: Group, plan: Plan, backend: Backend) -> Template | None:
    if not group.per_set or plan.chains > MAX_CHAINS or chains_class(plan.sampler) is not Chains:
        return None
    key = group.digest, plan.sampler.kind, backend
    with _lock:
        is_known, template = key in _templates, _templates.get(key)
    if not is_known:  # outside the lock, since a large graph would hold up every other job
        template = Template.of(group.spec, group.per_set, plan.sampler, backend)
    with _lock:
        template = _templates.setdefault(key, template)
        _templates.move_to_end(key)
        if len(_templates) > _KEPT_TEMPLATES:
            _templates.popitem(last=False)
    return template


def _start_compiling(group: Group, template: Template, plan: Plan) -> None:
    template.target.model.chosen_variables(plan.variables)
    dtypes = likely_dtype(plan.precision, template.backend), torch.float64
    likely, exact = (_first_density(group, template, dtype) for dtype in dtypes)
    likely.prepare(FusedDriver.kernel(plan.sampler))
    prepare_climb(template.backend)
    for density in exact, likely:
        density.prepare(density.evaluate_kernel)


def _first_density(group: Group, template: Template, dtype: torch.dtype) -> SetDensity:
    data = {node: group.spec.tensors[name].double()[None] for name, node in template.nodes.items()}
    return SetDensity(template.inner, template.backend, template.team, dtype, data)


def _verdict(group: Group, template: Template | InputError | None, backend: Backend) -> bool | InputError:
    """Of the probe: whether the template may be used, or the error if the graph itself is wrong."""
    if not group.probe or not group.per_set or isinstance(template, InputError):
        return True
    if template:
        density = _first_density(group, template, torch.float64)
        with contextlib.suppress(InputError):
            if template.has_right_indices(density.data):
                try:
                    group.probe.verify(density)
                except DependsOnSetError:  # the probe has values that the host computes from the data
                    group.probe.verify(density, group.spec.build().model)
                return True
    try:
        group.probe.verify(compile_for_points(group.spec.build(), backend))
    except InputError as error:
        return error
    return False


def _side_by_side(
    tasks: list[Callable[[CheckCancelled], None]], backend: Backend, check_cancelled: CheckCancelled
) -> None:
    """On a GPU each has a stream of its own. The first error stops the others."""
    checking, errors = threading.Lock(), list[BaseException]()
    streams = queue.SimpleQueue[torch.cuda.Stream | None]()
    for stream in _streams(backend):
        streams.put(stream)

    def check() -> None:
        with checking:
            if errors:
                raise errors[0]
            check_cancelled()

    def run(task: Callable[[CheckCancelled], None]) -> None:
        stream = streams.get()
        try:
            with torch.cuda.stream(stream) if stream else contextlib.nullcontext():
                check()
                task(check)
        except BaseException as error:
            errors.append(error)
        finally:
            streams.put(stream)

    def begin_thread() -> None:
        # An operation that is spread over cores which other threads hold spends its time waiting for them.
        if not backend.gpu:
            limit_own_cores(max(1, backend.processors // _THREADS[False]))

    with ThreadPoolExecutor(_THREADS[backend.gpu], "mixwell-sets", begin_thread) as pool:
        for task in tasks:
            pool.submit(contextvars.copy_context().run, run, task)
    if errors:
        raise errors[0]


@functools.cache
def _streams(backend: Backend) -> list[torch.cuda.Stream | None]:
    """Always the same ones, since torch keeps freed memory for the stream that used it."""
    if on_cuda := backend.device.type == "cuda":
        # torch loads its solvers at their first use, which fails if two threads get there together.
        with _lock:
            torch.linalg.cholesky_ex(torch.eye(2, device=backend.device))
    return [torch.cuda.Stream(backend.device) if on_cuda else None for _ in range(_THREADS[backend.gpu])]
