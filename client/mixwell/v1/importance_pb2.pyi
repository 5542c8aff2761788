from mixwell.v1 import target_pb2 as _target_pb2
from mixwell.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class EstimateImportanceRequest(_message.Message):
    __slots__ = ("target", "proposal", "samples", "n", "seed", "precision", "proposal_id", "log_weights", "resample", "return_weights", "variables", "skip_diagnostics")
    TARGET_FIELD_NUMBER: _ClassVar[int]
    PROPOSAL_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    N_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    PROPOSAL_ID_FIELD_NUMBER: _ClassVar[int]
    LOG_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    RESAMPLE_FIELD_NUMBER: _ClassVar[int]
    RETURN_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    SKIP_DIAGNOSTICS_FIELD_NUMBER: _ClassVar[int]
    target: _target_pb2.Target
    proposal: _target_pb2.Target
    samples: _tensor_pb2.Tensor
    n: int
    seed: int
    precision: str
    proposal_id: str
    log_weights: _tensor_pb2.Tensor
    resample: int
    return_weights: bool
    variables: _containers.RepeatedScalarFieldContainer[str]
    skip_diagnostics: bool
    def __init__(self, target: _Optional[_Union[_target_pb2.Target, _Mapping]] = ..., proposal: _Optional[_Union[_target_pb2.Target, _Mapping]] = ..., samples: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., n: _Optional[int] = ..., seed: _Optional[int] = ..., precision: _Optional[str] = ..., proposal_id: _Optional[str] = ..., log_weights: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., resample: _Optional[int] = ..., return_weights: bool = ..., variables: _Optional[_Iterable[str]] = ..., skip_diagnostics: bool = ...) -> None: ...

class WeightedEstimates(_message.Message):
    __slots__ = ("mean", "mean_error", "variance", "variance_error", "ess", "log_evidence", "log_evidence_error")
    MEAN_FIELD_NUMBER: _ClassVar[int]
    MEAN_ERROR_FIELD_NUMBER: _ClassVar[int]
    VARIANCE_FIELD_NUMBER: _ClassVar[int]
    VARIANCE_ERROR_FIELD_NUMBER: _ClassVar[int]
    ESS_FIELD_NUMBER: _ClassVar[int]
    LOG_EVIDENCE_FIELD_NUMBER: _ClassVar[int]
    LOG_EVIDENCE_ERROR_FIELD_NUMBER: _ClassVar[int]
    mean: _tensor_pb2.Tensor
    mean_error: _tensor_pb2.Tensor
    variance: _tensor_pb2.Tensor
    variance_error: _tensor_pb2.Tensor
    ess: float
    log_evidence: float
    log_evidence_error: float
    def __init__(self, mean: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., mean_error: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., variance: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., variance_error: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., ess: _Optional[float] = ..., log_evidence: _Optional[float] = ..., log_evidence_error: _Optional[float] = ...) -> None: ...

class EstimatedVariable(_message.Message):
    __slots__ = ("name", "shape", "first")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    name: str
    shape: _containers.RepeatedScalarFieldContainer[int]
    first: int
    def __init__(self, name: _Optional[str] = ..., shape: _Optional[_Iterable[int]] = ..., first: _Optional[int] = ...) -> None: ...

class EstimateImportanceResponse(_message.Message):
    __slots__ = ("mean", "ess", "log_evidence", "n", "warnings", "execution", "raw", "smoothed", "pareto_k", "variables", "resampled", "resampled_indices", "log_weights")
    MEAN_FIELD_NUMBER: _ClassVar[int]
    ESS_FIELD_NUMBER: _ClassVar[int]
    LOG_EVIDENCE_FIELD_NUMBER: _ClassVar[int]
    N_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    RAW_FIELD_NUMBER: _ClassVar[int]
    SMOOTHED_FIELD_NUMBER: _ClassVar[int]
    PARETO_K_FIELD_NUMBER: _ClassVar[int]
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    RESAMPLED_FIELD_NUMBER: _ClassVar[int]
    RESAMPLED_INDICES_FIELD_NUMBER: _ClassVar[int]
    LOG_WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    mean: _tensor_pb2.Tensor
    ess: float
    log_evidence: float
    n: int
    warnings: _containers.RepeatedScalarFieldContainer[str]
    execution: _tensor_pb2.Execution
    raw: WeightedEstimates
    smoothed: WeightedEstimates
    pareto_k: float
    variables: _containers.RepeatedCompositeFieldContainer[EstimatedVariable]
    resampled: _tensor_pb2.Tensor
    resampled_indices: _tensor_pb2.Tensor
    log_weights: _tensor_pb2.Tensor
    def __init__(self, mean: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., ess: _Optional[float] = ..., log_evidence: _Optional[float] = ..., n: _Optional[int] = ..., warnings: _Optional[_Iterable[str]] = ..., execution: _Optional[_Union[_tensor_pb2.Execution, _Mapping]] = ..., raw: _Optional[_Union[WeightedEstimates, _Mapping]] = ..., smoothed: _Optional[_Union[WeightedEstimates, _Mapping]] = ..., pareto_k: _Optional[float] = ..., variables: _Optional[_Iterable[_Union[EstimatedVariable, _Mapping]]] = ..., resampled: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., resampled_indices: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., log_weights: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...
