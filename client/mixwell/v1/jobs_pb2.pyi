from mixwell.v1 import chains_pb2 as _chains_pb2
from mixwell.v1 import draws_pb2 as _draws_pb2
from mixwell.v1 import gmm_pb2 as _gmm_pb2
from mixwell.v1 import resources_pb2 as _resources_pb2
from mixwell.v1 import target_pb2 as _target_pb2
from mixwell.v1 import tensor_pb2 as _tensor_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from typing import ClassVar as _ClassVar, Iterable as _Iterable, Mapping as _Mapping, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class JobState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    JOB_STATE_UNSPECIFIED: _ClassVar[JobState]
    JOB_STATE_QUEUED: _ClassVar[JobState]
    JOB_STATE_RUNNING: _ClassVar[JobState]
    JOB_STATE_DONE: _ClassVar[JobState]
    JOB_STATE_CANCELLED: _ClassVar[JobState]
    JOB_STATE_FAILED: _ClassVar[JobState]
JOB_STATE_UNSPECIFIED: JobState
JOB_STATE_QUEUED: JobState
JOB_STATE_RUNNING: JobState
JOB_STATE_DONE: JobState
JOB_STATE_CANCELLED: JobState
JOB_STATE_FAILED: JobState

class Job(_message.Message):
    __slots__ = ("resource", "state", "total", "done", "failed", "seed", "error")
    RESOURCE_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    TOTAL_FIELD_NUMBER: _ClassVar[int]
    DONE_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    resource: _resources_pb2.Resource
    state: JobState
    total: int
    done: int
    failed: int
    seed: int
    error: str
    def __init__(self, resource: _Optional[_Union[_resources_pb2.Resource, _Mapping]] = ..., state: _Optional[_Union[JobState, str]] = ..., total: _Optional[int] = ..., done: _Optional[int] = ..., failed: _Optional[int] = ..., seed: _Optional[int] = ..., error: _Optional[str] = ...) -> None: ...

class TableSlice(_message.Message):
    __slots__ = ("table", "first_row", "rows")
    TABLE_FIELD_NUMBER: _ClassVar[int]
    FIRST_ROW_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    table: int
    first_row: int
    rows: int
    def __init__(self, table: _Optional[int] = ..., first_row: _Optional[int] = ..., rows: _Optional[int] = ...) -> None: ...

class BatchEntry(_message.Message):
    __slots__ = ("x", "sample_weight", "refusal")
    X_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_WEIGHT_FIELD_NUMBER: _ClassVar[int]
    REFUSAL_FIELD_NUMBER: _ClassVar[int]
    x: TableSlice
    sample_weight: TableSlice
    refusal: str
    def __init__(self, x: _Optional[_Union[TableSlice, _Mapping]] = ..., sample_weight: _Optional[_Union[TableSlice, _Mapping]] = ..., refusal: _Optional[str] = ...) -> None: ...

class SubmitGmmBatchRequest(_message.Message):
    __slots__ = ("request_id", "tables", "entries", "options")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    TABLES_FIELD_NUMBER: _ClassVar[int]
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    tables: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.Tensor]
    entries: _containers.RepeatedCompositeFieldContainer[BatchEntry]
    options: _gmm_pb2.GmmOptions
    def __init__(self, request_id: _Optional[str] = ..., tables: _Optional[_Iterable[_Union[_tensor_pb2.Tensor, _Mapping]]] = ..., entries: _Optional[_Iterable[_Union[BatchEntry, _Mapping]]] = ..., options: _Optional[_Union[_gmm_pb2.GmmOptions, _Mapping]] = ...) -> None: ...

class SubmitGmmBatchResponse(_message.Message):
    __slots__ = ("job",)
    JOB_FIELD_NUMBER: _ClassVar[int]
    job: Job
    def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ...) -> None: ...

class TargetGroup(_message.Message):
    __slots__ = ("entries", "target", "data", "capacity", "rows", "row_axes", "starts", "probed_in")
    class RowAxesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    DATA_FIELD_NUMBER: _ClassVar[int]
    CAPACITY_FIELD_NUMBER: _ClassVar[int]
    ROWS_FIELD_NUMBER: _ClassVar[int]
    ROW_AXES_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    PROBED_IN_FIELD_NUMBER: _ClassVar[int]
    entries: _containers.RepeatedScalarFieldContainer[int]
    target: _target_pb2.Target
    data: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.NamedTensor]
    capacity: int
    rows: _containers.RepeatedScalarFieldContainer[int]
    row_axes: _containers.ScalarMap[str, int]
    starts: _tensor_pb2.Tensor
    probed_in: int
    def __init__(self, entries: _Optional[_Iterable[int]] = ..., target: _Optional[_Union[_target_pb2.Target, _Mapping]] = ..., data: _Optional[_Iterable[_Union[_tensor_pb2.NamedTensor, _Mapping]]] = ..., capacity: _Optional[int] = ..., rows: _Optional[_Iterable[int]] = ..., row_axes: _Optional[_Mapping[str, int]] = ..., starts: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., probed_in: _Optional[int] = ...) -> None: ...

class SubmitSampleBatchRequest(_message.Message):
    __slots__ = ("request_id", "groups", "refusals", "chains", "draws", "warmup", "sampler", "variables", "summaries_only", "seed", "precision")
    class RefusalsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: int
        value: str
        def __init__(self, key: _Optional[int] = ..., value: _Optional[str] = ...) -> None: ...
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    GROUPS_FIELD_NUMBER: _ClassVar[int]
    REFUSALS_FIELD_NUMBER: _ClassVar[int]
    CHAINS_FIELD_NUMBER: _ClassVar[int]
    DRAWS_FIELD_NUMBER: _ClassVar[int]
    WARMUP_FIELD_NUMBER: _ClassVar[int]
    SAMPLER_FIELD_NUMBER: _ClassVar[int]
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    SUMMARIES_ONLY_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    groups: _containers.RepeatedCompositeFieldContainer[TargetGroup]
    refusals: _containers.ScalarMap[int, str]
    chains: int
    draws: int
    warmup: int
    sampler: _chains_pb2.Sampler
    variables: _containers.RepeatedScalarFieldContainer[str]
    summaries_only: bool
    seed: int
    precision: str
    def __init__(self, request_id: _Optional[str] = ..., groups: _Optional[_Iterable[_Union[TargetGroup, _Mapping]]] = ..., refusals: _Optional[_Mapping[int, str]] = ..., chains: _Optional[int] = ..., draws: _Optional[int] = ..., warmup: _Optional[int] = ..., sampler: _Optional[_Union[_chains_pb2.Sampler, _Mapping]] = ..., variables: _Optional[_Iterable[str]] = ..., summaries_only: bool = ..., seed: _Optional[int] = ..., precision: _Optional[str] = ...) -> None: ...

class SubmitSampleBatchResponse(_message.Message):
    __slots__ = ("job",)
    JOB_FIELD_NUMBER: _ClassVar[int]
    job: Job
    def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ...) -> None: ...

class GetJobRequest(_message.Message):
    __slots__ = ("id", "wait_beyond")
    ID_FIELD_NUMBER: _ClassVar[int]
    WAIT_BEYOND_FIELD_NUMBER: _ClassVar[int]
    id: str
    wait_beyond: int
    def __init__(self, id: _Optional[str] = ..., wait_beyond: _Optional[int] = ...) -> None: ...

class GetJobResponse(_message.Message):
    __slots__ = ("job",)
    JOB_FIELD_NUMBER: _ClassVar[int]
    job: Job
    def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ...) -> None: ...

class CancelJobRequest(_message.Message):
    __slots__ = ("request_id", "id")
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    ID_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    id: str
    def __init__(self, request_id: _Optional[str] = ..., id: _Optional[str] = ...) -> None: ...

class CancelJobResponse(_message.Message):
    __slots__ = ("job",)
    JOB_FIELD_NUMBER: _ClassVar[int]
    job: Job
    def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ...) -> None: ...

class ListJobResultsRequest(_message.Message):
    __slots__ = ("id", "first", "columns")
    ID_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    COLUMNS_FIELD_NUMBER: _ClassVar[int]
    id: str
    first: int
    columns: bool
    def __init__(self, id: _Optional[str] = ..., first: _Optional[int] = ..., columns: bool = ...) -> None: ...

class EntryError(_message.Message):
    __slots__ = ("code", "message")
    CODE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    code: str
    message: str
    def __init__(self, code: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...

class BatchPosterior(_message.Message):
    __slots__ = ("description", "variables", "statistics")
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    STATISTICS_FIELD_NUMBER: _ClassVar[int]
    description: _draws_pb2.GetDrawsResponse
    variables: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.NamedTensor]
    statistics: _containers.RepeatedCompositeFieldContainer[_tensor_pb2.NamedTensor]
    def __init__(self, description: _Optional[_Union[_draws_pb2.GetDrawsResponse, _Mapping]] = ..., variables: _Optional[_Iterable[_Union[_tensor_pb2.NamedTensor, _Mapping]]] = ..., statistics: _Optional[_Iterable[_Union[_tensor_pb2.NamedTensor, _Mapping]]] = ...) -> None: ...

class JobResult(_message.Message):
    __slots__ = ("gmm", "error", "posterior")
    GMM_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    POSTERIOR_FIELD_NUMBER: _ClassVar[int]
    gmm: _gmm_pb2.Gmm
    error: EntryError
    posterior: BatchPosterior
    def __init__(self, gmm: _Optional[_Union[_gmm_pb2.Gmm, _Mapping]] = ..., error: _Optional[_Union[EntryError, _Mapping]] = ..., posterior: _Optional[_Union[BatchPosterior, _Mapping]] = ...) -> None: ...

class GmmColumns(_message.Message):
    __slots__ = ("entries", "parameters", "settings", "execution", "seed", "floors", "rows_seen", "log_likelihood", "bic", "converged", "iterations", "starts")
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    PARAMETERS_FIELD_NUMBER: _ClassVar[int]
    SETTINGS_FIELD_NUMBER: _ClassVar[int]
    EXECUTION_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    FLOORS_FIELD_NUMBER: _ClassVar[int]
    ROWS_SEEN_FIELD_NUMBER: _ClassVar[int]
    LOG_LIKELIHOOD_FIELD_NUMBER: _ClassVar[int]
    BIC_FIELD_NUMBER: _ClassVar[int]
    CONVERGED_FIELD_NUMBER: _ClassVar[int]
    ITERATIONS_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    entries: _containers.RepeatedScalarFieldContainer[int]
    parameters: _target_pb2.MixtureTarget
    settings: _gmm_pb2.GmmSettings
    execution: _tensor_pb2.Execution
    seed: int
    floors: _tensor_pb2.Tensor
    rows_seen: _containers.RepeatedScalarFieldContainer[float]
    log_likelihood: _containers.RepeatedScalarFieldContainer[float]
    bic: _containers.RepeatedScalarFieldContainer[float]
    converged: _containers.RepeatedScalarFieldContainer[bool]
    iterations: _containers.RepeatedScalarFieldContainer[int]
    starts: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, entries: _Optional[_Iterable[int]] = ..., parameters: _Optional[_Union[_target_pb2.MixtureTarget, _Mapping]] = ..., settings: _Optional[_Union[_gmm_pb2.GmmSettings, _Mapping]] = ..., execution: _Optional[_Union[_tensor_pb2.Execution, _Mapping]] = ..., seed: _Optional[int] = ..., floors: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., rows_seen: _Optional[_Iterable[float]] = ..., log_likelihood: _Optional[_Iterable[float]] = ..., bic: _Optional[_Iterable[float]] = ..., converged: _Optional[_Iterable[bool]] = ..., iterations: _Optional[_Iterable[int]] = ..., starts: _Optional[_Iterable[int]] = ...) -> None: ...

class ListJobResultsResponse(_message.Message):
    __slots__ = ("results", "gmm_columns")
    RESULTS_FIELD_NUMBER: _ClassVar[int]
    GMM_COLUMNS_FIELD_NUMBER: _ClassVar[int]
    results: _containers.RepeatedCompositeFieldContainer[JobResult]
    gmm_columns: _containers.RepeatedCompositeFieldContainer[GmmColumns]
    def __init__(self, results: _Optional[_Iterable[_Union[JobResult, _Mapping]]] = ..., gmm_columns: _Optional[_Iterable[_Union[GmmColumns, _Mapping]]] = ...) -> None: ...

class SummarizeJobRequest(_message.Message):
    __slots__ = ("id", "first")
    ID_FIELD_NUMBER: _ClassVar[int]
    FIRST_FIELD_NUMBER: _ClassVar[int]
    id: str
    first: int
    def __init__(self, id: _Optional[str] = ..., first: _Optional[int] = ...) -> None: ...

class SummaryLayout(_message.Message):
    __slots__ = ("variables",)
    VARIABLES_FIELD_NUMBER: _ClassVar[int]
    variables: _containers.RepeatedCompositeFieldContainer[_draws_pb2.DrawnValue]
    def __init__(self, variables: _Optional[_Iterable[_Union[_draws_pb2.DrawnValue, _Mapping]]] = ...) -> None: ...

class SummarizeJobResponse(_message.Message):
    __slots__ = ("next", "entries", "layouts", "entry_layouts", "summary", "summary_columns", "warned_entries", "first_warning")
    NEXT_FIELD_NUMBER: _ClassVar[int]
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    LAYOUTS_FIELD_NUMBER: _ClassVar[int]
    ENTRY_LAYOUTS_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_FIELD_NUMBER: _ClassVar[int]
    SUMMARY_COLUMNS_FIELD_NUMBER: _ClassVar[int]
    WARNED_ENTRIES_FIELD_NUMBER: _ClassVar[int]
    FIRST_WARNING_FIELD_NUMBER: _ClassVar[int]
    next: int
    entries: _containers.RepeatedScalarFieldContainer[int]
    layouts: _containers.RepeatedCompositeFieldContainer[SummaryLayout]
    entry_layouts: _containers.RepeatedScalarFieldContainer[int]
    summary: _tensor_pb2.Tensor
    summary_columns: _containers.RepeatedScalarFieldContainer[str]
    warned_entries: _containers.RepeatedScalarFieldContainer[int]
    first_warning: str
    def __init__(self, next: _Optional[int] = ..., entries: _Optional[_Iterable[int]] = ..., layouts: _Optional[_Iterable[_Union[SummaryLayout, _Mapping]]] = ..., entry_layouts: _Optional[_Iterable[int]] = ..., summary: _Optional[_Union[_tensor_pb2.Tensor, _Mapping]] = ..., summary_columns: _Optional[_Iterable[str]] = ..., warned_entries: _Optional[_Iterable[int]] = ..., first_warning: _Optional[str] = ...) -> None: ...
