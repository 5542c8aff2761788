from mixwell.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class ReparameterizeRequest(_message.Message):
    __slots__ = ("mu", "log_var", "logits", "seed")
    MU_FIELD_NUMBER: _ClassVar[int]
    LOG_VAR_FIELD_NUMBER: _ClassVar[int]
    LOGITS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    mu: _tensor_pb2.Tensor
    log_var: _tensor_pb2.Tensor
    logits: _tensor_pb2.Tensor
    seed: int
    def __init__(self, mu: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., log_var: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., logits: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., seed: _Optional[int] = ...) -> None: ...

class ReparameterizeResponse(_message.Message):
    __slots__ = ("z", "log_q", "components", "execution")
    Z_FIELD_NUMBER: _ClassVar[int]
    LOG_Q_FIELD_NUMBER: _ClassVar[int]
    COMPONENTS_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    z: _tensor_pb2.Tensor
    log_q: _tensor_pb2.Tensor
    components: _tensor_pb2.Tensor
    execution: _tensor_pb2.Execution
    def __init__(self, z: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., log_q: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., components: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., execution: _Optional[_Union[_tensor_pb2.Execution, _Mapping]] = ...) -> None: ...
