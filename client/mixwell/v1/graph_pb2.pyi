from mixwell.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class TermRole(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    TERM_ROLE_UNSPECIFIED: _ClassVar[TermRole]
    TERM_ROLE_LIKELIHOOD: _ClassVar[TermRole]
    TERM_ROLE_JACOBIAN: _ClassVar[TermRole]
    TERM_ROLE_REQUIREMENT: _ClassVar[TermRole]
    TERM_ROLE_POINTWISE: _ClassVar[TermRole]
    TERM_ROLE_CONDITIONAL: _ClassVar[TermRole]
TERM_ROLE_UNSPECIFIED: TermRole
TERM_ROLE_LIKELIHOOD: TermRole
TERM_ROLE_JACOBIAN: TermRole
TERM_ROLE_REQUIREMENT: TermRole
TERM_ROLE_POINTWISE: TermRole
TERM_ROLE_CONDITIONAL: TermRole

class Graph(_message.Message):
    __slots__ = ("nodes", "data", "terms", "variables", "probe", "warnings", "start")
    NODES_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    TERMS_FIELD_NUMBER: _ClassVar[int]
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    PROBE_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    START_FIELD_NUMBER: _ClassVar[int]
    nodes: _containers.RepeatedCompositeFieldContainer[Node]
    data: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.NamedTensor]
    terms: _containers.RepeatedCompositeFieldContainer[Term]
    variables: _containers.RepeatedCompositeFieldContainer[Variable]
    probe: Probe
    warnings: _containers.RepeatedScalarFieldContainer[str]
    start: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, nodes: _Optional[_Iterable[_Union[Node, _Mapping]]] = ..., data: _Optional[_Iterable[_Union[_tensor_pb2.NamedTensor, _Mapping]]] = ..., terms: _Optional[_Iterable[_Union[Term, _Mapping]]] = ..., variables: _Optional[_Iterable[_Union[Variable, _Mapping]]] = ..., probe: _Optional[_Union[Probe, _Mapping]] = ..., warnings: _Optional[_Iterable[str]] = ..., start: _Optional[_Iterable[float]] = ...) -> None: ...

class Node(_message.Message):
    __slots__ = ("op", "inputs", "attributes", "shape", "value", "name", "source")
    OP_FIELD_NUMBER: _ClassVar[int]
    INPUTS_FIELD_NUMBER: _ClassVar[int]
    ATTRIBUTES_FIELD_NUMBER: _ClassVar[int]
    SHAPE_FIELD_NUMBER: _ClassVar[int]
    VALUE_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    op: str
    inputs: _containers.RepeatedScalarFieldContainer[int]
    attributes: _containers.RepeatedScalarFieldContainer[int]
    shape: _containers.RepeatedScalarFieldContainer[int]
    value: float
    name: str
    source: str
    def __init__(self, op: _Optional[str] = ..., inputs: _Optional[_Iterable[int]] = ..., attributes: _Optional[_Iterable[int]] = ..., shape: _Optional[_Iterable[int]] = ..., value: _Optional[float] = ..., name: _Optional[str] = ..., source: _Optional[str] = ...) -> None: ...

class Term(_message.Message):
    __slots__ = ("name", "node", "role")
    NAME_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    ROLE_FIELD_NUMBER: _ClassVar[int]
    name: str
    node: int
    role: TermRole
    def __init__(self, name: _Optional[str] = ..., node: _Optional[int] = ..., role: _Optional[_Union[TermRole, str]] = ...) -> None: ...

class Variable(_message.Message):
    __slots__ = ("name", "node")
    NAME_FIELD_NUMBER: _ClassVar[int]
    NODE_FIELD_NUMBER: _ClassVar[int]
    name: str
    node: int
    def __init__(self, name: _Optional[str] = ..., node: _Optional[int] = ...) -> None: ...

class Probe(_message.Message):
    __slots__ = ("positions", "values", "gradients", "tolerance", "variables")
    POSITIONS_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    GRADIENTS_FIELD_NUMBER: _ClassVar[int]
    TOLERANCE_FIELD_NUMBER: _ClassVar[int]
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    positions: _tensor_pb2.Tensor
    values: _tensor_pb2.Tensor
    gradients: _tensor_pb2.Tensor
    tolerance: float
    variables: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.NamedTensor]
    def __init__(self, positions: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., values: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., gradients: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., tolerance: _Optional[float] = ..., variables: _Optional[_Iterable[_Union[_tensor_pb2.NamedTensor, _Mapping]]] = ...) -> None: ...
