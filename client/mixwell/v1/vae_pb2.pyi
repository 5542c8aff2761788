from mixwell.v1 import resources_pb2 as _resources_pb2
from mixwell.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Vae(_message.Message):
    __slots__ = ("resource", "input_dim", "hidden_dim", "latent_dim", "precision")
    RESOURCE_FIELD_NUMBER: _ClassVar[int]
    INPUT_DIM_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_DIM_FIELD_NUMBER: _ClassVar[int]
    LATENT_DIM_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    resource: _resources_pb2.Resource
    input_dim: int
    hidden_dim: int
    latent_dim: int
    precision: str
    def __init__(self, resource: _Optional[_Union[_resources_pb2.Resource, _Mapping]] = ..., input_dim: _Optional[int] = ..., hidden_dim: _Optional[int] = ..., latent_dim: _Optional[int] = ..., precision: _Optional[str] = ...) -> None: ...

class CreateVaeRequest(_message.Message):
    __slots__ = ("request_id", "input_dim", "hidden_dim", "latent_dim", "state_dict", "seed", "precision")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    INPUT_DIM_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_DIM_FIELD_NUMBER: _ClassVar[int]
    LATENT_DIM_FIELD_NUMBER: _ClassVar[int]
    STATE_DICT_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    input_dim: int
    hidden_dim: int
    latent_dim: int
    state_dict: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.NamedTensor]
    seed: int
    precision: str
    def __init__(self, request_id: _Optional[str] = ..., input_dim: _Optional[int] = ..., hidden_dim: _Optional[int] = ..., latent_dim: _Optional[int] = ..., state_dict: _Optional[_Iterable[_Union[_tensor_pb2.NamedTensor, _Mapping]]] = ..., seed: _Optional[int] = ..., precision: _Optional[str] = ...) -> None: ...

class CreateVaeResponse(_message.Message):
    __slots__ = ("vae",)
    VAE_FIELD_NUMBER: _ClassVar[int]
    vae: Vae
    def __init__(self, vae: _Optional[_Union[Vae, _Mapping]] = ...) -> None: ...

class GetVaeRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class GetVaeResponse(_message.Message):
    __slots__ = ("vae",)
    VAE_FIELD_NUMBER: _ClassVar[int]
    vae: Vae
    def __init__(self, vae: _Optional[_Union[Vae, _Mapping]] = ...) -> None: ...

class GetVaeWeightsRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class GetVaeWeightsResponse(_message.Message):
    __slots__ = ("state_dict",)
    STATE_DICT_FIELD_NUMBER: _ClassVar[int]
    state_dict: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.NamedTensor]
    def __init__(self, state_dict: _Optional[_Iterable[_Union[_tensor_pb2.NamedTensor, _Mapping]]] = ...) -> None: ...

class ComputeElboRequest(_message.Message):
    __slots__ = ("id", "x", "seed", "tf32")
    ID_FIELD_NUMBER: _ClassVar[int]
    X_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    TF32_FIELD_NUMBER: _ClassVar[int]
    id: str
    x: _tensor_pb2.Tensor
    seed: int
    tf32: bool
    def __init__(self, id: _Optional[str] = ..., x: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., seed: _Optional[int] = ..., tf32: bool = ...) -> None: ...

class ComputeElboResponse(_message.Message):
    __slots__ = ("elbo", "recon", "kl", "execution")
    ELBO_FIELD_NUMBER: _ClassVar[int]
    RECON_FIELD_NUMBER: _ClassVar[int]
    KL_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    elbo: _tensor_pb2.Tensor
    recon: _tensor_pb2.Tensor
    kl: _tensor_pb2.Tensor
    execution: _tensor_pb2.Execution
    def __init__(self, elbo: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., recon: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., kl: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., execution: _Optional[_Union[_tensor_pb2.Execution, _Mapping]] = ...) -> None: ...
