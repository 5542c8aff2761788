from mixwell.v1 import resources_pb2 as _resources_pb2
from mixwell.v1 import target_pb2 as _target_pb2
from mixwell.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Gmm(_message.Message):
    __slots__ = ("resource", "parameters", "settings", "report", "warnings", "execution")
    RESOURCE_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    resource: _resources_pb2.Resource
    parameters: _target_pb2.MixtureTarget
    settings: GmmSettings
    report: GmmReport
    warnings: _containers.RepeatedScalarFieldContainer[str]
    execution: _tensor_pb2.Execution
    def __init__(self, resource: _Optional[_Union[_resources_pb2.Resource, _Mapping]] = ..., parameters: _Optional[_Union[_target_pb2.MixtureTarget, _Mapping]] = ..., settings: _Optional[_Union[GmmSettings, _Mapping]] = ..., report: _Optional[_Union[GmmReport, _Mapping]] = ..., warnings: _Optional[_Iterable[str]] = ..., execution: _Optional[_Union[_tensor_pb2.Execution, _Mapping]] = ...) -> None: ...

class GmmSettings(_message.Message):
    __slots__ = ("reg_covar", "missing", "column_names", "rows_seen", "floors")
    REG_COVAR_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    COLUMN_NAMES_FIELD_NUMBER: _ClassVar[int]
    ROWS_SEEN_FIELD_NUMBER: _ClassVar[int]
    FLOORS_FIELD_NUMBER: _ClassVar[int]
    reg_covar: float
    missing: str
    column_names: _containers.RepeatedScalarFieldContainer[str]
    rows_seen: float
    floors: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, reg_covar: _Optional[float] = ..., missing: _Optional[str] = ..., column_names: _Optional[_Iterable[str]] = ..., rows_seen: _Optional[float] = ..., floors: _Optional[_Iterable[float]] = ...) -> None: ...

class GmmReport(_message.Message):
    __slots__ = ("log_likelihood", "bic", "converged", "iterations", "starts", "seed", "candidates", "lower_bound", "counts")
    LOG_LIKELIHOOD_FIELD_NUMBER: _ClassVar[int]
    BIC_FIELD_NUMBER: _ClassVar[int]
    CONVERGED_FIELD_NUMBER: _ClassVar[int]
    ITERATIONS_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    CANDIDATES_FIELD_NUMBER: _ClassVar[int]
    LOWER_BOUND_FIELD_NUMBER: _ClassVar[int]
    COUNTS_FIELD_NUMBER: _ClassVar[int]
    log_likelihood: float
    bic: float
    converged: bool
    iterations: int
    starts: int
    seed: int
    candidates: _containers.RepeatedCompositeFieldContainer[GmmCandidate]
    lower_bound: float
    counts: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, log_likelihood: _Optional[float] = ..., bic: _Optional[float] = ..., converged: bool = ..., iterations: _Optional[int] = ..., starts: _Optional[int] = ..., seed: _Optional[int] = ..., candidates: _Optional[_Iterable[_Union[GmmCandidate, _Mapping]]] = ..., lower_bound: _Optional[float] = ..., counts: _Optional[_Iterable[float]] = ...) -> None: ...

class GmmCandidate(_message.Message):
    __slots__ = ("n_components", "covariance_type", "log_likelihood", "bic", "converged", "collapsed")
    N_COMPONENTS_FIELD_NUMBER: _ClassVar[int]
    COVARIANCE_TYPE_FIELD_NUMBER: _ClassVar[int]
    LOG_LIKELIHOOD_FIELD_NUMBER: _ClassVar[int]
    BIC_FIELD_NUMBER: _ClassVar[int]
    CONVERGED_FIELD_NUMBER: _ClassVar[int]
    COLLAPSED_FIELD_NUMBER: _ClassVar[int]
    n_components: int
    covariance_type: str
    log_likelihood: float
    bic: float
    converged: bool
    collapsed: bool
    def __init__(self, n_components: _Optional[int] = ..., covariance_type: _Optional[str] = ..., log_likelihood: _Optional[float] = ..., bic: _Optional[float] = ..., converged: bool = ..., collapsed: bool = ...) -> None: ...

class GmmOptions(_message.Message):
    __slots__ = ("n_components", "covariance_types", "n_init", "max_iter", "tol", "reg_covar", "missing", "seed", "init", "column_names", "prior")
    N_COMPONENTS_FIELD_NUMBER: _ClassVar[int]
    COVARIANCE_TYPES_FIELD_NUMBER: _ClassVar[int]
    N_INIT_FIELD_NUMBER: _ClassVar[int]
    MAX_ITER_FIELD_NUMBER: _ClassVar[int]
    TOL_FIELD_NUMBER: _ClassVar[int]
    REG_COVAR_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    INIT_FIELD_NUMBER: _ClassVar[int]
    COLUMN_NAMES_FIELD_NUMBER: _ClassVar[int]
    PRIOR_FIELD_NUMBER: _ClassVar[int]
    n_components: _containers.RepeatedScalarFieldContainer[int]
    covariance_types: _containers.RepeatedScalarFieldContainer[str]
    n_init: int
    max_iter: int
    tol: float
    reg_covar: float
    missing: str
    seed: int
    init: _target_pb2.Target
    column_names: _containers.RepeatedScalarFieldContainer[str]
    prior: GmmPrior
    def __init__(self, n_components: _Optional[_Iterable[int]] = ..., covariance_types: _Optional[_Iterable[str]] = ..., n_init: _Optional[int] = ..., max_iter: _Optional[int] = ..., tol: _Optional[float] = ..., reg_covar: _Optional[float] = ..., missing: _Optional[str] = ..., seed: _Optional[int] = ..., init: _Optional[_Union[_target_pb2.Target, _Mapping]] = ..., column_names: _Optional[_Iterable[str]] = ..., prior: _Optional[_Union[GmmPrior, _Mapping]] = ...) -> None: ...

class GmmPrior(_message.Message):
    __slots__ = ("weights", "concentration", "mean_precision", "degrees_of_freedom", "mean", "covariance")
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    CONCENTRATION_FIELD_NUMBER: _ClassVar[int]
    MEAN_PRECISION_FIELD_NUMBER: _ClassVar[int]
    DEGREES_OF_FREEDOM_FIELD_NUMBER: _ClassVar[int]
    MEAN_FIELD_NUMBER: _ClassVar[int]
    COVARIANCE_FIELD_NUMBER: _ClassVar[int]
    weights: str
    concentration: float
    mean_precision: float
    degrees_of_freedom: float
    mean: _containers.RepeatedScalarFieldContainer[float]
    covariance: _containers.RepeatedScalarFieldContainer[float]
    def __init__(self, weights: _Optional[str] = ..., concentration: _Optional[float] = ..., mean_precision: _Optional[float] = ..., degrees_of_freedom: _Optional[float] = ..., mean: _Optional[_Iterable[float]] = ..., covariance: _Optional[_Iterable[float]] = ...) -> None: ...

class GmmSource(_message.Message):
    __slots__ = ("id", "target")
    ID_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    id: str
    target: _target_pb2.Target
    def __init__(self, id: _Optional[str] = ..., target: _Optional[_Union[_target_pb2.Target, _Mapping]] = ...) -> None: ...

class CreateGmmRequest(_message.Message):
    __slots__ = ("request_id", "parameters", "settings", "report", "warnings", "execution")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    REPORT_FIELD_NUMBER: _ClassVar[int]
    WARNINGS_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    parameters: _target_pb2.Target
    settings: GmmSettings
    report: GmmReport
    warnings: _containers.RepeatedScalarFieldContainer[str]
    execution: _tensor_pb2.Execution
    def __init__(self, request_id: _Optional[str] = ..., parameters: _Optional[_Union[_target_pb2.Target, _Mapping]] = ..., settings: _Optional[_Union[GmmSettings, _Mapping]] = ..., report: _Optional[_Union[GmmReport, _Mapping]] = ..., warnings: _Optional[_Iterable[str]] = ..., execution: _Optional[_Union[_tensor_pb2.Execution, _Mapping]] = ...) -> None: ...

class CreateGmmResponse(_message.Message):
    __slots__ = ("gmm",)
    GMM_FIELD_NUMBER: _ClassVar[int]
    gmm: Gmm
    def __init__(self, gmm: _Optional[_Union[Gmm, _Mapping]] = ...) -> None: ...

class FitGmmRequest(_message.Message):
    __slots__ = ("request_id", "x", "sample_weight", "options")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    X_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    x: _tensor_pb2.Tensor
    sample_weight: _tensor_pb2.Tensor
    options: GmmOptions
    def __init__(self, request_id: _Optional[str] = ..., x: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., sample_weight: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., options: _Optional[_Union[GmmOptions, _Mapping]] = ...) -> None: ...

class FitGmmResponse(_message.Message):
    __slots__ = ("gmm",)
    GMM_FIELD_NUMBER: _ClassVar[int]
    gmm: Gmm
    def __init__(self, gmm: _Optional[_Union[Gmm, _Mapping]] = ...) -> None: ...

class GetGmmRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class GetGmmResponse(_message.Message):
    __slots__ = ("gmm",)
    GMM_FIELD_NUMBER: _ClassVar[int]
    gmm: Gmm
    def __init__(self, gmm: _Optional[_Union[Gmm, _Mapping]] = ...) -> None: ...

class StepGmmRequest(_message.Message):
    __slots__ = ("request_id", "id", "x", "sample_weight", "reg_covar", "missing")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    X_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    REG_COVAR_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    id: str
    x: _tensor_pb2.Tensor
    sample_weight: _tensor_pb2.Tensor
    reg_covar: float
    missing: str
    def __init__(self, request_id: _Optional[str] = ..., id: _Optional[str] = ..., x: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., sample_weight: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., reg_covar: _Optional[float] = ..., missing: _Optional[str] = ...) -> None: ...

class StepGmmResponse(_message.Message):
    __slots__ = ("gmm", "log_likelihood")
    GMM_FIELD_NUMBER: _ClassVar[int]
    LOG_LIKELIHOOD_FIELD_NUMBER: _ClassVar[int]
    gmm: Gmm
    log_likelihood: float
    def __init__(self, gmm: _Optional[_Union[Gmm, _Mapping]] = ..., log_likelihood: _Optional[float] = ...) -> None: ...

class PartialFitGmmRequest(_message.Message):
    __slots__ = ("request_id", "id", "x", "sample_weight", "decay", "missing")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    X_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    DECAY_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    id: str
    x: _tensor_pb2.Tensor
    sample_weight: _tensor_pb2.Tensor
    decay: float
    missing: str
    def __init__(self, request_id: _Optional[str] = ..., id: _Optional[str] = ..., x: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., sample_weight: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., decay: _Optional[float] = ..., missing: _Optional[str] = ...) -> None: ...

class PartialFitGmmResponse(_message.Message):
    __slots__ = ("gmm", "log_likelihood")
    GMM_FIELD_NUMBER: _ClassVar[int]
    LOG_LIKELIHOOD_FIELD_NUMBER: _ClassVar[int]
    gmm: Gmm
    log_likelihood: float
    def __init__(self, gmm: _Optional[_Union[Gmm, _Mapping]] = ..., log_likelihood: _Optional[float] = ...) -> None: ...

class ScoreGmmRequest(_message.Message):
    __slots__ = ("gmm", "x", "missing", "log_densities", "labels", "probabilities")
    GMM_FIELD_NUMBER: _ClassVar[int]
    X_FIELD_NUMBER: _ClassVar[int]
    MISSING_FIELD_NUMBER: _ClassVar[int]
    LOG_DENSITIES_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    PROBABILITIES_FIELD_NUMBER: _ClassVar[int]
    gmm: GmmSource
    x: _tensor_pb2.Tensor
    missing: str
    log_densities: bool
    labels: bool
    probabilities: bool
    def __init__(self, gmm: _Optional[_Union[GmmSource, _Mapping]] = ..., x: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., missing: _Optional[str] = ..., log_densities: bool = ..., labels: bool = ..., probabilities: bool = ...) -> None: ...

class ScoreGmmResponse(_message.Message):
    __slots__ = ("log_densities", "labels", "probabilities", "execution")
    LOG_DENSITIES_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    PROBABILITIES_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    log_densities: _tensor_pb2.Tensor
    labels: _tensor_pb2.Tensor
    probabilities: _tensor_pb2.Tensor
    execution: _tensor_pb2.Execution
    def __init__(self, log_densities: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., labels: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., probabilities: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., execution: _Optional[_Union[_tensor_pb2.Execution, _Mapping]] = ...) -> None: ...

class SampleGmmRequest(_message.Message):
    __slots__ = ("gmm", "n", "seed")
    GMM_FIELD_NUMBER: _ClassVar[int]
    N_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    gmm: GmmSource
    n: int
    seed: int
    def __init__(self, gmm: _Optional[_Union[GmmSource, _Mapping]] = ..., n: _Optional[int] = ..., seed: _Optional[int] = ...) -> None: ...

class SampleGmmResponse(_message.Message):
    __slots__ = ("draws", "labels")
    DRAWS_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    draws: _tensor_pb2.Tensor
    labels: _tensor_pb2.Tensor
    def __init__(self, draws: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., labels: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ...) -> None: ...
