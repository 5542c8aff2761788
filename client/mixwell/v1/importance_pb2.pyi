from mixwell.v1 import target_pb2 as _target_pb2
from mixwell.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class EstimateImportanceRequest(_message.Message):
    __slots__ = ("target", "proposal", "samples", "n", "seed", "precision")
    TARGET_FIELD_NUMBER: _ClassVar[int]
    PROPOSAL_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    N_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    target: _target_pb2.Target
    proposal: _target_pb2.Target
    samples: _tensor_pb2.Tensor
    n: int
    seed: int
    precision: str
    def __init__(self, target: _Optional[_Union[_target_pb2.Target, _Mapping]] = ..., proposal: _Optional[_Union[_target_pb2.Target, _Mapping]] = ..., samples: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., n: _Optional[int] = ..., seed: _Optional[int] = ..., precision: _Optional[str] = ...) -> None: ...

class EstimateImportanceResponse(_message.Message):
    __slots__ = ("mean", "ess", "log_evidence", "n", "warnings", "execution")
    MEAN_FIELD_NUMBER: _ClassVar[int]
    ESS_FIELD_NUMBER: _ClassVar[int]
    LOG_EVIDENCE_FIELD_NUMBER: _ClassVar[int]
    N_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    mean: _tensor_pb2.Tensor
    ess: float
    log_evidence: float
    n: int
    warnings: _containers.RepeatedScalarFieldContainer[str]
    execution: _tensor_pb2.Execution
    def __init__(self, mean: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., ess: _Optional[float] = ..., log_evidence: _Optional[float] = ..., n: _Optional[int] = ..., warnings: _Optional[_Iterable[str]] = ..., execution: _Optional[_Union[_tensor_pb2.Execution, _Mapping]] = ...) -> None: ...
