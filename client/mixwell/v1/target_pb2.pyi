from mixwell.v1 import graph_pb2 as _graph_pb2
from mixwell.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Target(_message.Message):
    __slots__ = ("gaussian", "mixture", "regression", "graph")
    GAUSSIAN_FIELD_NUMBER: _ClassVar[int]
    MIXTURE_FIELD_NUMBER: _ClassVar[int]
    REGRESSION_FIELD_NUMBER: _ClassVar[int]
    GRAPH_FIELD_NUMBER: _ClassVar[int]
    gaussian: GaussianTarget
    mixture: MixtureTarget
    regression: RegressionTarget
    graph: _graph_pb2.Graph
    def __init__(self, gaussian: _Optional[_Union[GaussianTarget, _Mapping]] = ..., mixture: _Optional[_Union[MixtureTarget, _Mapping]] = ..., regression: _Optional[_Union[RegressionTarget, _Mapping]] = ..., graph: _Optional[_Union[_graph_pb2.Graph, _Mapping]] = ...) -> None: ...

class GaussianTarget(_message.Message):
    __slots__ = ("mean", "cov")
    MEAN_FIELD_NUMBER: _ClassVar[int]
    COV_FIELD_NUMBER: _ClassVar[int]
    mean: _tensor_pb2.Tensor
    cov: _tensor_pb2.Tensor
    def __init__(self, mean: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., cov: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class MixtureTarget(_message.Message):
    __slots__ = ("weights", "means", "covariances", "covariance_type")
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    MEANS_FIELD_NUMBER: _ClassVar[int]
    COVARIANCES_FIELD_NUMBER: _ClassVar[int]
    COVARIANCE_TYPE_FIELD_NUMBER: _ClassVar[int]
    weights: _tensor_pb2.Tensor
    means: _tensor_pb2.Tensor
    covariances: _tensor_pb2.Tensor
    covariance_type: str
    def __init__(self, weights: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., means: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., covariances: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., covariance_type: _Optional[str] = ...) -> None: ...

class RegressionTarget(_message.Message):
    __slots__ = ("x", "y", "family", "prior_scale", "sigma_scale")
    X_FIELD_NUMBER: _ClassVar[int]
    Y_FIELD_NUMBER: _ClassVar[int]
    FAMILY_FIELD_NUMBER: _ClassVar[int]
    PRIOR_SCALE_FIELD_NUMBER: _ClassVar[int]
    SIGMA_SCALE_FIELD_NUMBER: _ClassVar[int]
    x: _tensor_pb2.Tensor
    y: _tensor_pb2.Tensor
    family: str
    prior_scale: float
    sigma_scale: float
    def __init__(self, x: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., y: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., family: _Optional[str] = ..., prior_scale: _Optional[float] = ..., sigma_scale: _Optional[float] = ...) -> None: ...
