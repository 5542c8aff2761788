from mixwell.v1 import resources_pb2 as _resources_pb2
from mixwell.v1 import target_pb2 as _target_pb2
from mixwell.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ViFit(_message.Message):
    __slots__ = ("resource", "family", "weights", "means", "scales", "elbo", "elbo_error", "elbo_trace", "pareto_k", "status", "seed", "warnings", "execution")
    RESOURCE_FIELD_NUMBER: _ClassVar[int]
    FAMILY_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    MEANS_FIELD_NUMBER: _ClassVar[int]
    SCALES_FIELD_NUMBER: _ClassVar[int]
    ELBO_FIELD_NUMBER: _ClassVar[int]
    ELBO_ERROR_FIELD_NUMBER: _ClassVar[int]
    ELBO_TRACE_FIELD_NUMBER: _ClassVar[int]
    PARETO_K_FIELD_NUMBER: _ClassVar[int]
    STATUS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    resource: _resources_pb2.Resource
    family: str
    weights: _tensor_pb2.Tensor
    means: _tensor_pb2.Tensor
    scales: _tensor_pb2.Tensor
    elbo: float
    elbo_error: float
    elbo_trace: _tensor_pb2.Tensor
    pareto_k: float
    status: str
    seed: int
    warnings: _containers.RepeatedScalarFieldContainer[str]
    execution: _tensor_pb2.Execution
    def __init__(self, resource: _Optional[_Union[_resources_pb2.Resource, _Mapping]] = ..., family: _Optional[str] = ..., weights: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., means: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., scales: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., elbo: _Optional[float] = ..., elbo_error: _Optional[float] = ..., elbo_trace: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., pareto_k: _Optional[float] = ..., status: _Optional[str] = ..., seed: _Optional[int] = ..., warnings: _Optional[_Iterable[str]] = ..., execution: _Optional[_Union[_tensor_pb2.Execution, _Mapping]] = ...) -> None: ...

class CreateViFitRequest(_message.Message):
    __slots__ = ("request_id", "target", "family", "n_components", "covariance_type", "init", "seed")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    FAMILY_FIELD_NUMBER: _ClassVar[int]
    N_COMPONENTS_FIELD_NUMBER: _ClassVar[int]
    COVARIANCE_TYPE_FIELD_NUMBER: _ClassVar[int]
    INIT_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    target: _target_pb2.Target
    family: str
    n_components: int
    covariance_type: str
    init: _tensor_pb2.Tensor
    seed: int
    def __init__(self, request_id: _Optional[str] = ..., target: _Optional[_Union[_target_pb2.Target, _Mapping]] = ..., family: _Optional[str] = ..., n_components: _Optional[int] = ..., covariance_type: _Optional[str] = ..., init: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., seed: _Optional[int] = ...) -> None: ...

class CreateViFitResponse(_message.Message):
    __slots__ = ("resource",)
    RESOURCE_FIELD_NUMBER: _ClassVar[int]
    resource: _resources_pb2.Resource
    def __init__(self, resource: _Optional[_Union[_resources_pb2.Resource, _Mapping]] = ...) -> None: ...

class GetViFitRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class GetViFitResponse(_message.Message):
    __slots__ = ("fit",)
    FIT_FIELD_NUMBER: _ClassVar[int]
    fit: ViFit
    def __init__(self, fit: _Optional[_Union[ViFit, _Mapping]] = ...) -> None: ...

class StepViFitRequest(_message.Message):
    __slots__ = ("request_id", "id", "max_steps")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    MAX_STEPS_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    id: str
    max_steps: int
    def __init__(self, request_id: _Optional[str] = ..., id: _Optional[str] = ..., max_steps: _Optional[int] = ...) -> None: ...

class StepViFitResponse(_message.Message):
    __slots__ = ("steps", "elbo", "fit")
    STEPS_FIELD_NUMBER: _ClassVar[int]
    ELBO_FIELD_NUMBER: _ClassVar[int]
    FIT_FIELD_NUMBER: _ClassVar[int]
    steps: int
    elbo: float
    fit: ViFit
    def __init__(self, steps: _Optional[int] = ..., elbo: _Optional[float] = ..., fit: _Optional[_Union[ViFit, _Mapping]] = ...) -> None: ...

class SampleViFitRequest(_message.Message):
    __slots__ = ("request_id", "id", "draws", "seed")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    DRAWS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    id: str
    draws: int
    seed: int
    def __init__(self, request_id: _Optional[str] = ..., id: _Optional[str] = ..., draws: _Optional[int] = ..., seed: _Optional[int] = ...) -> None: ...

class SampleViFitResponse(_message.Message):
    __slots__ = ("draws_id",)
    DRAWS_ID_FIELD_NUMBER: _ClassVar[int]
    draws_id: str
    def __init__(self, draws_id: _Optional[str] = ...) -> None: ...
