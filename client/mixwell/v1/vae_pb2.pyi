from mixwell.v1 import resources_pb2 as _resources_pb2
from mixwell.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Vae(_message.Message):
    __slots__ = ("resource", "input_dim", "hidden_dim", "latent_dim", "precision", "epochs")
    RESOURCE_FIELD_NUMBER: _ClassVar[int]
    INPUT_DIM_FIELD_NUMBER: _ClassVar[int]
    HIDDEN_DIM_FIELD_NUMBER: _ClassVar[int]
    LATENT_DIM_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    EPOCHS_FIELD_NUMBER: _ClassVar[int]
    resource: _resources_pb2.Resource
    input_dim: int
    hidden_dim: int
    latent_dim: int
    precision: str
    epochs: int
    def __init__(self, resource: _Optional[_Union[_resources_pb2.Resource, _Mapping]] = ..., input_dim: _Optional[int] = ..., hidden_dim: _Optional[int] = ..., latent_dim: _Optional[int] = ..., precision: _Optional[str] = ..., epochs: _Optional[int] = ...) -> None: ...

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

class FitVaeRequest(_message.Message):
    __slots__ = ("request_id", "id", "x", "validation", "epochs", "batch_size", "learning_rate", "seed")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    X_FIELD_NUMBER: _ClassVar[int]
    VALIDATION_FIELD_NUMBER: _ClassVar[int]
    EPOCHS_FIELD_NUMBER: _ClassVar[int]
    BATCH_SIZE_FIELD_NUMBER: _ClassVar[int]
    LEARNING_RATE_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    id: str
    x: _tensor_pb2.Tensor
    validation: _tensor_pb2.Tensor
    epochs: int
    batch_size: int
    learning_rate: float
    seed: int
    def __init__(self, request_id: _Optional[str] = ..., id: _Optional[str] = ..., x: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., validation: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., epochs: _Optional[int] = ..., batch_size: _Optional[int] = ..., learning_rate: _Optional[float] = ..., seed: _Optional[int] = ...) -> None: ...

class VaeHistory(_message.Message):
    __slots__ = ("elbo", "validation_elbo")
    ELBO_FIELD_NUMBER: _ClassVar[int]
    VALIDATION_ELBO_FIELD_NUMBER: _ClassVar[int]
    elbo: _tensor_pb2.Tensor
    validation_elbo: _tensor_pb2.Tensor
    def __init__(self, elbo: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., validation_elbo: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class FitVaeResponse(_message.Message):
    __slots__ = ("vae", "done", "rows_done", "elbo", "validation_elbo", "execution", "history", "diverged", "warnings")
    VAE_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    ROWS_DONE_FIELD_NUMBER: _ClassVar[int]
    ELBO_FIELD_NUMBER: _ClassVar[int]
    VALIDATION_ELBO_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    DIVERGED_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    vae: Vae
    done: int
    rows_done: int
    elbo: float
    validation_elbo: float
    execution: _tensor_pb2.Execution
    history: VaeHistory
    diverged: bool
    warnings: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, vae: _Optional[_Union[Vae, _Mapping]] = ..., done: _Optional[int] = ..., rows_done: _Optional[int] = ..., elbo: _Optional[float] = ..., validation_elbo: _Optional[float] = ..., execution: _Optional[_Union[_tensor_pb2.Execution, _Mapping]] = ..., history: _Optional[_Union[VaeHistory, _Mapping]] = ..., diverged: bool = ..., warnings: _Optional[_Iterable[str]] = ...) -> None: ...

class GetVaeHistoryRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class GetVaeHistoryResponse(_message.Message):
    __slots__ = ("history",)
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    history: VaeHistory
    def __init__(self, history: _Optional[_Union[VaeHistory, _Mapping]] = ...) -> None: ...

class EncodeVaeRequest(_message.Message):
    __slots__ = ("id", "x")
    ID_FIELD_NUMBER: _ClassVar[int]
    X_FIELD_NUMBER: _ClassVar[int]
    id: str
    x: _tensor_pb2.Tensor
    def __init__(self, id: _Optional[str] = ..., x: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...

class EncodeVaeResponse(_message.Message):
    __slots__ = ("mu", "log_var", "execution")
    MU_FIELD_NUMBER: _ClassVar[int]
    LOG_VAR_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    mu: _tensor_pb2.Tensor
    log_var: _tensor_pb2.Tensor
    execution: _tensor_pb2.Execution
    def __init__(self, mu: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., log_var: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., execution: _Optional[_Union[_tensor_pb2.Execution, _Mapping]] = ...) -> None: ...

class DecodeVaeRequest(_message.Message):
    __slots__ = ("id", "z", "x", "n", "seed")
    ID_FIELD_NUMBER: _ClassVar[int]
    Z_FIELD_NUMBER: _ClassVar[int]
    X_FIELD_NUMBER: _ClassVar[int]
    N_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    id: str
    z: _tensor_pb2.Tensor
    x: _tensor_pb2.Tensor
    n: int
    seed: int
    def __init__(self, id: _Optional[str] = ..., z: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., x: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., n: _Optional[int] = ..., seed: _Optional[int] = ...) -> None: ...

class DecodeVaeResponse(_message.Message):
    __slots__ = ("means", "execution")
    MEANS_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    means: _tensor_pb2.Tensor
    execution: _tensor_pb2.Execution
    def __init__(self, means: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., execution: _Optional[_Union[_tensor_pb2.Execution, _Mapping]] = ...) -> None: ...

class ComputeLogLikelihoodRequest(_message.Message):
    __slots__ = ("id", "x", "n", "seed")
    ID_FIELD_NUMBER: _ClassVar[int]
    X_FIELD_NUMBER: _ClassVar[int]
    N_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    id: str
    x: _tensor_pb2.Tensor
    n: int
    seed: int
    def __init__(self, id: _Optional[str] = ..., x: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., n: _Optional[int] = ..., seed: _Optional[int] = ...) -> None: ...

class ComputeLogLikelihoodResponse(_message.Message):
    __slots__ = ("log_likelihood", "ess", "execution")
    LOG_LIKELIHOOD_FIELD_NUMBER: _ClassVar[int]
    ESS_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    log_likelihood: _tensor_pb2.Tensor
    ess: _tensor_pb2.Tensor
    execution: _tensor_pb2.Execution
    def __init__(self, log_likelihood: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., ess: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., execution: _Optional[_Union[_tensor_pb2.Execution, _Mapping]] = ...) -> None: ...
