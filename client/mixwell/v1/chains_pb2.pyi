from mixwell.v1 import draws_pb2 as _draws_pb2
from mixwell.v1 import graph_pb2 as _graph_pb2
from mixwell.v1 import resources_pb2 as _resources_pb2
from mixwell.v1 import target_pb2 as _target_pb2
from mixwell.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Sampler(_message.Message):
    __slots__ = ("hmc_num_steps", "nuts_max_depth", "adaptive_nuts", "smc", "step_size", "target_accept")
    HMC_NUM_STEPS_FIELD_NUMBER: _ClassVar[int]
    NUTS_MAX_DEPTH_FIELD_NUMBER: _ClassVar[int]
    ADAPTIVE_NUTS_FIELD_NUMBER: _ClassVar[int]
    SMC_FIELD_NUMBER: _ClassVar[int]
    STEP_SIZE_FIELD_NUMBER: _ClassVar[int]
    TARGET_ACCEPT_FIELD_NUMBER: _ClassVar[int]
    hmc_num_steps: int
    nuts_max_depth: int
    adaptive_nuts: AdaptiveNuts
    smc: Smc
    step_size: float
    target_accept: float
    def __init__(self, hmc_num_steps: _Optional[int] = ..., nuts_max_depth: _Optional[int] = ..., adaptive_nuts: _Optional[_Union[AdaptiveNuts, _Mapping]] = ..., smc: _Optional[_Union[Smc, _Mapping]] = ..., step_size: _Optional[float] = ..., target_accept: _Optional[float] = ...) -> None: ...

class AdaptiveNuts(_message.Message):
    __slots__ = ("max_depth",)
    MAX_DEPTH_FIELD_NUMBER: _ClassVar[int]
    max_depth: int
    def __init__(self, max_depth: _Optional[int] = ...) -> None: ...

class Smc(_message.Message):
    __slots__ = ("particles", "target_ess", "moves")
    PARTICLES_FIELD_NUMBER: _ClassVar[int]
    TARGET_ESS_FIELD_NUMBER: _ClassVar[int]
    MOVES_FIELD_NUMBER: _ClassVar[int]
    particles: int
    target_ess: float
    moves: int
    def __init__(self, particles: _Optional[int] = ..., target_ess: _Optional[float] = ..., moves: _Optional[int] = ...) -> None: ...

class Chains(_message.Message):
    __slots__ = ("resource", "count", "dim", "iteration", "seed", "step_size", "metric_rank", "team", "execution", "warnings", "reparameterized", "sampler")
    RESOURCE_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    DIM_FIELD_NUMBER: _ClassVar[int]
    ITERATION_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    STEP_SIZE_FIELD_NUMBER: _ClassVar[int]
    METRIC_RANK_FIELD_NUMBER: _ClassVar[int]
    TEAM_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    REPARAMETERIZED_FIELD_NUMBER: _ClassVar[int]
    SAMPLER_FIELD_NUMBER: _ClassVar[int]
    resource: _resources_pb2.Resource
    count: int
    dim: int
    iteration: int
    seed: int
    step_size: float
    metric_rank: int
    team: int
    execution: _tensor_pb2.Execution
    warnings: _containers.RepeatedScalarFieldContainer[str]
    reparameterized: _containers.RepeatedScalarFieldContainer[str]
    sampler: str
    def __init__(self, resource: _Optional[_Union[_resources_pb2.Resource, _Mapping]] = ..., count: _Optional[int] = ..., dim: _Optional[int] = ..., iteration: _Optional[int] = ..., seed: _Optional[int] = ..., step_size: _Optional[float] = ..., metric_rank: _Optional[int] = ..., team: _Optional[int] = ..., execution: _Optional[_Union[_tensor_pb2.Execution, _Mapping]] = ..., warnings: _Optional[_Iterable[str]] = ..., reparameterized: _Optional[_Iterable[str]] = ..., sampler: _Optional[str] = ...) -> None: ...

class CreateChainsRequest(_message.Message):
    __slots__ = ("request_id", "target", "count", "sampler", "init", "seed", "precision", "plan", "init_fit_id", "probe_follows")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    COUNT_FIELD_NUMBER: _ClassVar[int]
    SAMPLER_FIELD_NUMBER: _ClassVar[int]
    INIT_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    PLAN_FIELD_NUMBER: _ClassVar[int]
    INIT_FIT_ID_FIELD_NUMBER: _ClassVar[int]
    PROBE_FOLLOWS_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    target: _target_pb2.Target
    count: int
    sampler: Sampler
    init: _tensor_pb2.Tensor
    seed: int
    precision: str
    plan: SamplingPlan
    init_fit_id: str
    probe_follows: bool
    def __init__(self, request_id: _Optional[str] = ..., target: _Optional[_Union[_target_pb2.Target, _Mapping]] = ..., count: _Optional[int] = ..., sampler: _Optional[_Union[Sampler, _Mapping]] = ..., init: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., seed: _Optional[int] = ..., precision: _Optional[str] = ..., plan: _Optional[_Union[SamplingPlan, _Mapping]] = ..., init_fit_id: _Optional[str] = ..., probe_follows: bool = ...) -> None: ...

class SamplingPlan(_message.Message):
    __slots__ = ("draws", "thin", "variables")
    DRAWS_FIELD_NUMBER: _ClassVar[int]
    THIN_FIELD_NUMBER: _ClassVar[int]
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    draws: int
    thin: int
    variables: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, draws: _Optional[int] = ..., thin: _Optional[int] = ..., variables: _Optional[_Iterable[str]] = ...) -> None: ...

class CreateChainsResponse(_message.Message):
    __slots__ = ("chains",)
    CHAINS_FIELD_NUMBER: _ClassVar[int]
    chains: Chains
    def __init__(self, chains: _Optional[_Union[Chains, _Mapping]] = ...) -> None: ...

class VerifyChainsRequest(_message.Message):
    __slots__ = ("id", "probe")
    ID_FIELD_NUMBER: _ClassVar[int]
    PROBE_FIELD_NUMBER: _ClassVar[int]
    id: str
    probe: _graph_pb2.Probe
    def __init__(self, id: _Optional[str] = ..., probe: _Optional[_Union[_graph_pb2.Probe, _Mapping]] = ...) -> None: ...

class VerifyChainsResponse(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class GetChainsRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class GetChainsResponse(_message.Message):
    __slots__ = ("chains",)
    CHAINS_FIELD_NUMBER: _ClassVar[int]
    chains: Chains
    def __init__(self, chains: _Optional[_Union[Chains, _Mapping]] = ...) -> None: ...

class StepChainsRequest(_message.Message):
    __slots__ = ("request_id", "id", "iterations")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    ITERATIONS_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    id: str
    iterations: int
    def __init__(self, request_id: _Optional[str] = ..., id: _Optional[str] = ..., iterations: _Optional[int] = ...) -> None: ...

class StepChainsResponse(_message.Message):
    __slots__ = ("positions", "accepted", "iteration", "divergences", "execution", "warnings")
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    ACCEPTED_FIELD_NUMBER: _ClassVar[int]
    ITERATION_FIELD_NUMBER: _ClassVar[int]
    DIVERGENCES_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    positions: _tensor_pb2.Tensor
    accepted: _tensor_pb2.Tensor
    iteration: int
    divergences: int
    execution: _tensor_pb2.Execution
    warnings: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, positions: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., accepted: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., iteration: _Optional[int] = ..., divergences: _Optional[int] = ..., execution: _Optional[_Union[_tensor_pb2.Execution, _Mapping]] = ..., warnings: _Optional[_Iterable[str]] = ...) -> None: ...

class WarmUpChainsRequest(_message.Message):
    __slots__ = ("request_id", "id", "iterations")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    ITERATIONS_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    id: str
    iterations: int
    def __init__(self, request_id: _Optional[str] = ..., id: _Optional[str] = ..., iterations: _Optional[int] = ...) -> None: ...

class WarmUpChainsResponse(_message.Message):
    __slots__ = ("done", "chains")
    DONE_FIELD_NUMBER: _ClassVar[int]
    CHAINS_FIELD_NUMBER: _ClassVar[int]
    done: int
    chains: Chains
    def __init__(self, done: _Optional[int] = ..., chains: _Optional[_Union[Chains, _Mapping]] = ...) -> None: ...

class SampleChainsRequest(_message.Message):
    __slots__ = ("request_id", "id", "draws", "thin", "variables", "draws_id")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    DRAWS_FIELD_NUMBER: _ClassVar[int]
    THIN_FIELD_NUMBER: _ClassVar[int]
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    DRAWS_ID_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    id: str
    draws: int
    thin: int
    variables: _containers.RepeatedScalarFieldContainer[str]
    draws_id: str
    def __init__(self, request_id: _Optional[str] = ..., id: _Optional[str] = ..., draws: _Optional[int] = ..., thin: _Optional[int] = ..., variables: _Optional[_Iterable[str]] = ..., draws_id: _Optional[str] = ...) -> None: ...

class SampleChainsResponse(_message.Message):
    __slots__ = ("draws_id", "done", "divergences", "layout")
    DRAWS_ID_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    DIVERGENCES_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    draws_id: str
    done: int
    divergences: int
    layout: _draws_pb2.DrawsLayout
    def __init__(self, draws_id: _Optional[str] = ..., done: _Optional[int] = ..., divergences: _Optional[int] = ..., layout: _Optional[_Union[_draws_pb2.DrawsLayout, _Mapping]] = ...) -> None: ...

class StreamChainsRequest(_message.Message):
    __slots__ = ("request_id", "id", "draws", "thin", "variables", "block")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    DRAWS_FIELD_NUMBER: _ClassVar[int]
    THIN_FIELD_NUMBER: _ClassVar[int]
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    BLOCK_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    id: str
    draws: int
    thin: int
    variables: _containers.RepeatedScalarFieldContainer[str]
    block: int
    def __init__(self, request_id: _Optional[str] = ..., id: _Optional[str] = ..., draws: _Optional[int] = ..., thin: _Optional[int] = ..., variables: _Optional[_Iterable[str]] = ..., block: _Optional[int] = ...) -> None: ...

class StreamChainsResponse(_message.Message):
    __slots__ = ("variables", "statistics", "iteration", "warnings")
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    STATISTICS_FIELD_NUMBER: _ClassVar[int]
    ITERATION_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    variables: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.NamedTensor]
    statistics: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.NamedTensor]
    iteration: int
    warnings: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, variables: _Optional[_Iterable[_Union[_tensor_pb2.NamedTensor, _Mapping]]] = ..., statistics: _Optional[_Iterable[_Union[_tensor_pb2.NamedTensor, _Mapping]]] = ..., iteration: _Optional[int] = ..., warnings: _Optional[_Iterable[str]] = ...) -> None: ...

class EvaluateDensityRequest(_message.Message):
    __slots__ = ("target", "positions", "precision", "include_source")
    TARGET_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    INCLUDE_SOURCE_FIELD_NUMBER: _ClassVar[int]
    target: _target_pb2.Target
    positions: _tensor_pb2.Tensor
    precision: str
    include_source: bool
    def __init__(self, target: _Optional[_Union[_target_pb2.Target, _Mapping]] = ..., positions: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., precision: _Optional[str] = ..., include_source: bool = ...) -> None: ...

class EvaluateDensityResponse(_message.Message):
    __slots__ = ("values", "gradients", "execution", "source")
    VALUES_FIELD_NUMBER: _ClassVar[int]
    GRADIENTS_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    values: _tensor_pb2.Tensor
    gradients: _tensor_pb2.Tensor
    execution: _tensor_pb2.Execution
    source: str
    def __init__(self, values: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., gradients: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., execution: _Optional[_Union[_tensor_pb2.Execution, _Mapping]] = ..., source: _Optional[str] = ...) -> None: ...
