"""DrawsService."""

import math
from collections.abc import Iterator, Mapping

import numpy as np
import torch
from numpy.typing import NDArray

from mixwell.v1 import draws_pb2 as pb
from mixwell.v1 import tensor_pb2
from mixwell.wire import codec
from mixwell_kernels.mcmc.diagnostics import COLUMNS
from mixwell_kernels.mcmc.smc.evidence import pooled_evidence
from mixwell_server.base.memory import HOST, require_memory
from mixwell_server.base.staging import stage, staging_buffer
from mixwell_server.resources.draws import Draws
from mixwell_server.rpc.call import Call, decode_precision, describe
from mixwell_server.rpc.targets import decode_target

_WORKING_COPIES = 6  # of a block, some of them in float64


def get_draws(call: Call, request: pb.GetDrawsRequest) -> pb.GetDrawsResponse:
    with call.hold(Draws, request.id) as draws:
        (table, warnings), record = draws.summary(request.skip_on_demand), draws.record
        return pb.GetDrawsResponse(
            resource=describe(draws),
            chains=draws.chains,
            draws=record.count,
            variables=_encode_shapes({name: node.shape for name, node in draws.variables.items()}),
            likelihoods=_encode_shapes(draws.likelihoods),
            summary=call.encode(table),
            summary_columns=COLUMNS,
            divergences=record.divergences,
            gradient_evaluations=record.steps,
            warnings=warnings,
            execution=call.execution(draws.dtype, record.path, record.device),
            seed=record.seed,
            warmup_seconds=record.warmup_seconds,
            sampling_seconds=record.sampling_seconds,
            layout=encode_layout(draws, record.count),
            reparameterized=record.reparameterized,
            evidence=encode_evidence(record.log_evidences),
        )


def create_draws(call: Call, request: pb.CreateDrawsRequest) -> pb.CreateDrawsResponse:
    spec, positions = decode_target(call, request.target), call.tensor("positions", request.positions)
    draws = call.add(Draws.of_positions(spec, positions))
    return pb.CreateDrawsResponse(
        resource=describe(draws),
        variables=_encode_shapes({name: node.shape for name, node in draws.variables.items()}),
        likelihoods=_encode_shapes(draws.likelihoods),
    )


def compute_loo(call: Call, request: pb.ComputeLooRequest) -> pb.ComputeLooResponse:
    with call.hold(Draws, request.id) as draws:
        loo = draws.loo(request.likelihoods, call.check_cancelled)
    return pb.ComputeLooResponse(
        likelihoods=_encode_shapes(loo.shapes),
        elpd=loo.elpd,
        se=loo.se,
        p_eff=loo.p_eff,
        pointwise=call.encode(loo.pointwise),
        pareto_k=call.encode(loo.pareto_k),
        warnings=loo.warnings,
    )


def _encode_shapes(shapes: Mapping[str, tuple[int, ...]]) -> list[pb.DrawnValue]:
    return [pb.DrawnValue(name=name, shape=shape) for name, shape in shapes.items()]


def encode_evidence(log_evidences: list[float]) -> pb.Evidence | None:
    if not log_evidences:
        return None
    return pb.Evidence(**pooled_evidence(log_evidences)._asdict(), group_log_evidences=log_evidences)


def read_draws(call: Call, request: pb.ReadDrawsRequest) -> pb.ReadDrawsResponse:
    with call.hold(Draws, request.id) as draws:
        variables = call.encode_named((name, draws.read(name)) for name in request.variables)
        likelihoods = call.encode_named((name, draws.read_likelihood(name)) for name in request.likelihoods)
        statistics = call.encode_named(draws.statistics().items() if request.statistics else ())
        return pb.ReadDrawsResponse(variables=variables, likelihoods=likelihoods, statistics=statistics)


def follow_draws(call: Call, request: pb.FollowDrawsRequest) -> Iterator[Iterator[bytes]]:
    """It neither holds the draws nor takes a time slice, so the sampler never waits for it."""
    draws = call.get(Draws, request.id)
    dtype, length = decode_precision(request.precision) or draws.dtype, draws.block_draws
    size = sum(math.prod(draws.shape_of(name)) for name in request.variables) * dtype.itemsize
    size += request.statistics * sum(each.itemsize for each in draws.statistic_types().values())
    block_bytes = draws.chains * min(length, request.draws) * size
    del draws  # a stalled reader pins nothing to the device
    if not block_bytes:
        return
    require_memory(call.device, _WORKING_COPIES * block_bytes, "a block of draws", "read fewer variables")
    require_memory(HOST, block_bytes, "a block of draws", "read fewer variables")
    skipped, offset = divmod(request.offset, block_bytes)
    firsts = range(request.first_block * length, request.draws, (request.block_stride or 1) * length)
    with staging_buffer(call.device, block_bytes) as buffer:
        for first in firsts[skipped:]:
            end = min(first + length, request.draws)
            yield codec.frame_chunks(_stage_block(call, request, first, end, dtype, buffer)[offset:])
            offset = 0


def _stage_block(
    call: Call, request: pb.FollowDrawsRequest, first: int, end: int, dtype: torch.dtype, buffer: torch.Tensor
) -> NDArray[np.uint8]:
    draws = call.get(Draws, request.id)
    values, statistics = draws.wait_for(first, end, call.raise_if_stopped)

    def arrays() -> Iterator[torch.Tensor]:
        adjacent = values if draws.record.chosen else values.contiguous()  # once, for all the variables
        for name in request.variables:
            yield draws.variable(name, adjacent).to(dtype)
        if request.statistics:
            yield from draws.statistics(statistics).values()

    return stage(call.device, arrays(), buffer)


def encode_layout(draws: Draws, count: int) -> pb.DrawsLayout:
    layout = pb.DrawsLayout(chains=draws.chains, draws=count, block_draws=draws.block_draws)
    dtype = _wire_type(draws.dtype)
    for name, node in draws.variables.items():
        layout.variables.add(name=name, dtype=dtype, shape=node.shape, on_demand=name in draws.on_demand)
    for name, own in draws.statistic_types().items():
        layout.statistics.add(name=name, dtype=_wire_type(own))
    return layout


def _wire_type(dtype: torch.dtype) -> "tensor_pb2.DType":
    return codec.WIRE_TYPES[torch.empty(0, dtype=dtype).numpy().dtype]
