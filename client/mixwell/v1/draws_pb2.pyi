from mixwell.v1 import resources_pb2 as _resources_pb2
from mixwell.v1 import target_pb2 as _target_pb2
from mixwell.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DrawnValue(_message.Message):
    __slots__ = ("name", "shape")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    name: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ...) -> None: ...

class DrawsArray(_message.Message):
    __slots__ = ("name", "dtype", "shape", "on_demand")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DTYPE_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    ON_DEMAND_FIELD_NUMBER: _ClassVar[int]
    name: str
    dtype: _tensor_pb2.DType
    shape: _containers.RepeatedScalarFieldContainer[int]
    on_demand: bool
    def __init__(self, name: _Optional[str] = ..., dtype: _Optional[_Union[_tensor_pb2.DType, str]] = ..., shape: _Optional[_Iterable[int]] = ..., on_demand: bool = ...) -> None: ...

class DrawsLayout(_message.Message):
    __slots__ = ("chains", "draws", "block_draws", "variables", "statistics")
    CHAINS_FIELD_NUMBER: _ClassVar[int]
    DRAWS_FIELD_NUMBER: _ClassVar[int]
    BLOCK_DRAWS_FIELD_NUMBER: _ClassVar[int]
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    STATISTICS_FIELD_NUMBER: _ClassVar[int]
    chains: int
    draws: int
    block_draws: int
    variables: _containers.RepeatedCompositeFieldContainer[DrawsArray]
    statistics: _containers.RepeatedCompositeFieldContainer[DrawsArray]
    def __init__(self, chains: _Optional[int] = ..., draws: _Optional[int] = ..., block_draws: _Optional[int] = ..., variables: _Optional[_Iterable[_Union[DrawsArray, _Mapping]]] = ..., statistics: _Optional[_Iterable[_Union[DrawsArray, _Mapping]]] = ...) -> None: ...

class GetDrawsRequest(_message.Message):
    __slots__ = ("id", "skip_on_demand")
    ID_FIELD_NUMBER: _ClassVar[int]
    SKIP_ON_DEMAND_FIELD_NUMBER: _ClassVar[int]
    id: str
    skip_on_demand: bool
    def __init__(self, id: _Optional[str] = ..., skip_on_demand: bool = ...) -> None: ...

class GetDrawsResponse(_message.Message):
    __slots__ = ("resource", "chains", "draws", "variables", "likelihoods", "summary", "summary_columns", "divergences", "gradient_evaluations", "warnings", "execution", "seed", "warmup_seconds", "sampling_seconds", "layout", "reparameterized", "evidence")
    RESOURCE_FIELD_NUMBER: _ClassVar[int]
    CHAINS_FIELD_NUMBER: _ClassVar[int]
    DRAWS_FIELD_NUMBER: _ClassVar[int]
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    LIKELIHOODS_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_COLUMNS_FIELD_NUMBER: _ClassVar[int]
    DIVERGENCES_FIELD_NUMBER: _ClassVar[int]
    GRADIENT_EVALUATIONS_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    WARMUP_SECONDS_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_SECONDS_FIELD_NUMBER: _ClassVar[int]
    LAYOUT_FIELD_NUMBER: _ClassVar[int]
    REPARAMETERIZED_FIELD_NUMBER: _ClassVar[int]
    EVIDENCE_FIELD_NUMBER: _ClassVar[int]
    resource: _resources_pb2.Resource
    chains: int
    draws: int
    variables: _containers.RepeatedCompositeFieldContainer[DrawnValue]
    likelihoods: _containers.RepeatedCompositeFieldContainer[DrawnValue]
    summary: _tensor_pb2.Tensor
    summary_columns: _containers.RepeatedScalarFieldContainer[str]
    divergences: int
    gradient_evaluations: int
    warnings: _containers.RepeatedScalarFieldContainer[str]
    execution: _tensor_pb2.Execution
    seed: int
    warmup_seconds: float
    sampling_seconds: float
    layout: DrawsLayout
    reparameterized: _containers.RepeatedScalarFieldContainer[str]
    evidence: Evidence
    def __init__(self, resource: _Optional[_Union[_resources_pb2.Resource, _Mapping]] = ..., chains: _Optional[int] = ..., draws: _Optional[int] = ..., variables: _Optional[_Iterable[_Union[DrawnValue, _Mapping]]] = ..., likelihoods: _Optional[_Iterable[_Union[DrawnValue, _Mapping]]] = ..., summary: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., summary_columns: _Optional[_Iterable[str]] = ..., divergences: _Optional[int] = ..., gradient_evaluations: _Optional[int] = ..., warnings: _Optional[_Iterable[str]] = ..., execution: _Optional[_Union[_tensor_pb2.Execution, _Mapping]] = ..., seed: _Optional[int] = ..., warmup_seconds: _Optional[float] = ..., sampling_seconds: _Optional[float] = ..., layout: _Optional[_Union[DrawsLayout, _Mapping]] = ..., reparameterized: _Optional[_Iterable[str]] = ..., evidence: _Optional[_Union[Evidence, _Mapping]] = ...) -> None: ...

class Evidence(_message.Message):
    __slots__ = ("log_evidence", "log_evidence_error", "group_log_evidences")
    LOG_EVIDENCE_FIELD_NUMBER: _ClassVar[int]
    LOG_EVIDENCE_ERROR_FIELD_NUMBER: _ClassVar[int]
    GROUP_LOG_EVIDENCES_FIELD_NUMBER: _ClassVar[int]
    log_evidence: float
    log_evidence_error: float
    group_log_evidences: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, log_evidence: _Optional[float] = ..., log_evidence_error: _Optional[float] = ..., group_log_evidences: _Optional[_Iterable[float]] = ...) -> None: ...

class ReadDrawsRequest(_message.Message):
    __slots__ = ("id", "variables", "likelihoods", "statistics")
    ID_FIELD_NUMBER: _ClassVar[int]
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    LIKELIHOODS_FIELD_NUMBER: _ClassVar[int]
    STATISTICS_FIELD_NUMBER: _ClassVar[int]
    id: str
    variables: _containers.RepeatedScalarFieldContainer[str]
    likelihoods: _containers.RepeatedScalarFieldContainer[str]
    statistics: bool
    def __init__(self, id: _Optional[str] = ..., variables: _Optional[_Iterable[str]] = ..., likelihoods: _Optional[_Iterable[str]] = ..., statistics: bool = ...) -> None: ...

class ReadDrawsResponse(_message.Message):
    __slots__ = ("variables", "likelihoods", "statistics")
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    LIKELIHOODS_FIELD_NUMBER: _ClassVar[int]
    STATISTICS_FIELD_NUMBER: _ClassVar[int]
    variables: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.NamedTensor]
    likelihoods: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.NamedTensor]
    statistics: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.NamedTensor]
    def __init__(self, variables: _Optional[_Iterable[_Union[_tensor_pb2.NamedTensor, _Mapping]]] = ..., likelihoods: _Optional[_Iterable[_Union[_tensor_pb2.NamedTensor, _Mapping]]] = ..., statistics: _Optional[_Iterable[_Union[_tensor_pb2.NamedTensor, _Mapping]]] = ...) -> None: ...

class FollowDrawsRequest(_message.Message):
    __slots__ = ("id", "draws", "variables", "statistics", "precision", "first_block", "block_stride", "offset")
    ID_FIELD_NUMBER: _ClassVar[int]
    DRAWS_FIELD_NUMBER: _ClassVar[int]
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    STATISTICS_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    FIRST_BLOCK_FIELD_NUMBER: _ClassVar[int]
    BLOCK_STRIDE_FIELD_NUMBER: _ClassVar[int]
    OFFSET_FIELD_NUMBER: _ClassVar[int]
    id: str
    draws: int
    variables: _containers.RepeatedScalarFieldContainer[str]
    statistics: bool
    precision: str
    first_block: int
    block_stride: int
    offset: int
    def __init__(self, id: _Optional[str] = ..., draws: _Optional[int] = ..., variables: _Optional[_Iterable[str]] = ..., statistics: bool = ..., precision: _Optional[str] = ..., first_block: _Optional[int] = ..., block_stride: _Optional[int] = ..., offset: _Optional[int] = ...) -> None: ...

class FollowDrawsResponse(_message.Message):
    __slots__ = ("chunk",)
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    chunk: bytes
    def __init__(self, chunk: _Optional[bytes] = ...) -> None: ...

class CreateDrawsRequest(_message.Message):
    __slots__ = ("request_id", "target", "positions")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    target: _target_pb2.Target
    positions: _tensor_pb2.Tensor
    def __init__(self, request_id: _Optional[str] = ..., target: _Optional[_Union[_target_pb2.Target, _Mapping]] = ..., positions: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class CreateDrawsResponse(_message.Message):
    __slots__ = ("resource", "variables", "likelihoods")
    RESOURCE_FIELD_NUMBER: _ClassVar[int]
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    LIKELIHOODS_FIELD_NUMBER: _ClassVar[int]
    resource: _resources_pb2.Resource
    variables: _containers.RepeatedCompositeFieldContainer[DrawnValue]
    likelihoods: _containers.RepeatedCompositeFieldContainer[DrawnValue]
    def __init__(self, resource: _Optional[_Union[_resources_pb2.Resource, _Mapping]] = ..., variables: _Optional[_Iterable[_Union[DrawnValue, _Mapping]]] = ..., likelihoods: _Optional[_Iterable[_Union[DrawnValue, _Mapping]]] = ...) -> None: ...

class ComputeLooRequest(_message.Message):
    __slots__ = ("id", "likelihoods")
    ID_FIELD_NUMBER: _ClassVar[int]
    LIKELIHOODS_FIELD_NUMBER: _ClassVar[int]
    id: str
    likelihoods: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, id: _Optional[str] = ..., likelihoods: _Optional[_Iterable[str]] = ...) -> None: ...

class ComputeLooResponse(_message.Message):
    __slots__ = ("likelihoods", "elpd", "se", "p_eff", "pointwise", "pareto_k", "warnings")
    LIKELIHOODS_FIELD_NUMBER: _ClassVar[int]
    ELPD_FIELD_NUMBER: _ClassVar[int]
    SE_FIELD_NUMBER: _ClassVar[int]
    P_EFF_FIELD_NUMBER: _ClassVar[int]
    POINTWISE_FIELD_NUMBER: _ClassVar[int]
    PARETO_K_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    likelihoods: _containers.RepeatedCompositeFieldContainer[DrawnValue]
    elpd: float
    se: float
    p_eff: float
    pointwise: _tensor_pb2.Tensor
    pareto_k: _tensor_pb2.Tensor
    warnings: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, likelihoods: _Optional[_Iterable[_Union[DrawnValue, _Mapping]]] = ..., elpd: _Optional[float] = ..., se: _Optional[float] = ..., p_eff: _Optional[float] = ..., pointwise: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., pareto_k: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., warnings: _Optional[_Iterable[str]] = ...) -> None: ...
