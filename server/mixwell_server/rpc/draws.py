"""DrawsService."""

from mixwell.v1 import draws_pb2 as pb
from mixwell_kernels.mcmc.diagnostics import COLUMNS
from mixwell_server.resources.draws import Draws
from mixwell_server.rpc.call import Call, describe


def get_draws(call: Call, request: pb.GetDrawsRequest) -> pb.GetDrawsResponse:
    with call.hold(Draws, request.id) as draws:
        (table, warnings), record = draws.summary(), draws.record
        return pb.GetDrawsResponse(
            resource=describe(draws),
            chains=draws.chains,
            draws=record.count,
            variables=[pb.DrawnValue(name=name, shape=node.shape) for name, node in draws.variables.items()],
            likelihoods=[pb.DrawnValue(name=name, shape=shape) for name, shape in draws.likelihoods.items()],
            summary=call.encode(table),
            summary_columns=COLUMNS,
            divergences=record.divergences,
            gradient_evaluations=record.steps,
            warnings=warnings,
            execution=call.execution(draws.dtype, record.path, record.device),
            seed=record.seed,
            warmup_seconds=record.warmup_seconds,
            sampling_seconds=record.sampling_seconds,
        )


def read_draws(call: Call, request: pb.ReadDrawsRequest) -> pb.ReadDrawsResponse:
    with call.hold(Draws, request.id) as draws:
        variables = call.encode_named((name, draws.read(name)) for name in request.variables)
        likelihoods = call.encode_named((name, draws.read_likelihood(name)) for name in request.likelihoods)
        statistics = call.encode_named(draws.statistics().items() if request.statistics else ())
        return pb.ReadDrawsResponse(variables=variables, likelihoods=likelihoods, statistics=statistics)
