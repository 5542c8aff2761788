"""Target messages to the kernels' own types."""

from mixwell.errors import InvalidArgumentError
from mixwell.v1 import target_pb2 as pb
from mixwell_kernels.mixture.parameters import Mixture
from mixwell_server.rpc.call import Call


def decode_mixture(call: Call, name: str, target: pb.Target) -> Mixture:
    """A target that must be a Gaussian or a mixture."""
    if target.HasField("gaussian"):
        gaussian = target.gaussian
        cov = call.host_tensor("cov", gaussian.cov) if gaussian.HasField("cov") else None
        return Mixture.gaussian(call.host_tensor("mean", gaussian.mean), cov)
    if target.HasField("mixture"):
        mixture = target.mixture
        return Mixture.of(
            call.host_tensor("weights", mixture.weights),
            call.host_tensor("means", mixture.means),
            call.host_tensor("covariances", mixture.covariances),
            mixture.covariance_type or "full",
        )
    found = target.WhichOneof("kind") or "missing"
    raise InvalidArgumentError(f"{name} is {found}; it must be a Gaussian, a Mixture or a fitted GMM")
