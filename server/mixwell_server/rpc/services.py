"""Every service: its stubs, and the module that holds its handlers."""

from mixwell.v1 import (
    chains_pb2,
    data_pb2,
    draws_pb2,
    gmm_pb2,
    importance_pb2,
    info_pb2,
    jobs_pb2,
    resources_pb2,
    vae_pb2,
    variational_pb2,
    vi_pb2,
)
from mixwell_server.rpc import (
    chains,
    data,
    draws,
    gmm,
    importance,
    info,
    jobs,
    resources,
    vae,
    variational,
    vi,
)

SERVICES = (
    (chains_pb2, chains),
    (data_pb2, data),
    (draws_pb2, draws),
    (importance_pb2, importance),
    (gmm_pb2, gmm),
    (info_pb2, info),
    (jobs_pb2, jobs),
    (resources_pb2, resources),
    (vae_pb2, vae),
    (variational_pb2, variational),
    (vi_pb2, vi),
)
