"""Target messages to the kernels' own types."""

from mixwell.errors import InvalidArgumentError
from mixwell.v1 import chains_pb2, graph_pb2
from mixwell.v1 import target_pb2 as pb
from mixwell_kernels.compiler import check_graph_size
from mixwell_kernels.density.probe import Probe
from mixwell_kernels.density.spec import TargetSpec
from mixwell_kernels.gaussians.parameters import Mixture
from mixwell_server.rpc.call import Call, set_fields

_ROLES = {
    graph_pb2.TERM_ROLE_LIKELIHOOD: "likelihood",
    graph_pb2.TERM_ROLE_JACOBIAN: "jacobian",
    graph_pb2.TERM_ROLE_REQUIREMENT: "requirement",
    graph_pb2.TERM_ROLE_POINTWISE: "pointwise",
    graph_pb2.TERM_ROLE_CONDITIONAL: "conditional",
}


def decode_target(call: Call, target: pb.Target) -> TargetSpec:
    """Any target. `TargetSpec.build` checks it."""
    if target.WhichOneof("kind") is None:
        raise InvalidArgumentError(
            "target is missing; set one of its graph, regression, gaussian and mixture"
        )
    if target.HasField("regression"):
        regression = target.regression
        fields = set_fields(regression, "prior_scale", "sigma_scale")
        tensors = {"x": call.host_tensor("X", regression.x), "y": call.host_tensor("y", regression.y)}
        return TargetSpec("regression", fields | {"family": regression.family or "bernoulli"}, tensors)
    if not target.HasField("graph"):
        return TargetSpec.of_mixture(decode_mixture(call, "target", target))
    graph = target.graph
    check_graph_size(max(len(graph.nodes), len(graph.data), len(graph.terms), len(graph.variables)))
    data = {entry.name: call.host_tensor(entry.name, entry.tensor) for entry in graph.data}
    if len(data) < len(graph.data):
        raise InvalidArgumentError("two of the graph's data tensors have the same name; rename one")
    fields = {
        "nodes": [
            [n.op, list(n.inputs), list(n.attributes), list(n.shape), n.value, n.name, n.source]
            for n in graph.nodes
        ],
        "terms": [[term.name, term.node, _ROLES.get(term.role, "prior")] for term in graph.terms],
        "variables": [[variable.name, variable.node] for variable in graph.variables],
        "start": list(graph.start),
    }
    return TargetSpec("graph", fields, data)


def decode_probe(call: Call, target: pb.Target) -> Probe | None:
    return decode_probe_of(call, target.graph)


def decode_probe_of(call: Call, message: graph_pb2.Graph | chains_pb2.VerifyChainsRequest) -> Probe | None:
    if not message.HasField("probe"):
        return None
    probe, names = message.probe, ("positions", "values", "gradients")
    positions, values, gradients = (call.host_tensor(f"the probe's {x}", getattr(probe, x)) for x in names)
    check_graph_size(len(probe.variables))
    variables = {x.name: call.host_tensor(f"the probe's {x.name[:80]!r}", x.tensor) for x in probe.variables}
    return Probe(positions, values, gradients, probe.tolerance, variables)


def decode_mixture(call: Call, name: str, target: pb.Target) -> Mixture:
    """A target that must be a Gaussian or a mixture."""
    if target.HasField("gaussian"):
        cov = call.optional_tensor("cov", target.gaussian)
        return Mixture.gaussian(call.host_tensor("mean", target.gaussian.mean), cov)
    if target.HasField("mixture"):
        mixture, names = target.mixture, ("weights", "means", "covariances")
        weights, means, covariances = (call.host_tensor(name, getattr(mixture, name)) for name in names)
        return Mixture.of(weights, means, covariances, mixture.covariance_type or "full")
    found = target.WhichOneof("kind") or "missing"
    raise InvalidArgumentError(f"{name} is {found}; it must be a Gaussian, a Mixture or a fitted GMM")


def model_warnings(target: pb.Target) -> list[str]:
    """What the front end said of the model, within bounds."""
    return [warning[:500] for warning in target.graph.warnings[:16]]
