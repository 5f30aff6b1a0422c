"""Resume a killed Ray job, with each row's output exactly once."""

from rowmark._admin.inspect import Status, failed_rows, status, verify
from rowmark._admin.repair import repair
from rowmark._config import CheckpointConfig, Report
from rowmark._errors import (
    ConfigError,
    DamageError,
    FailedRowsError,
    IdError,
    InputError,
    JobChangedError,
    ModelError,
    NewerFormatError,
    PathConflictError,
    PipelineError,
    RowmarkError,
    SchemaError,
    StallError,
    StorageError,
    SupersededError,
    WorkerCrashError,
)
from rowmark._run import preview, run
from rowmark._sources.whole_files import files

__all__ = [
    "CheckpointConfig",
    "ConfigError",
    "DamageError",
    "FailedRowsError",
    "IdError",
    "InputError",
    "JobChangedError",
    "ModelError",
    "NewerFormatError",
    "PathConflictError",
    "PipelineError",
    "Report",
    "RowmarkError",
    "SchemaError",
    "StallError",
    "Status",
    "StorageError",
    "SupersededError",
    "WorkerCrashError",
    "failed_rows",
    "files",
    "preview",
    "repair",
    "run",
    "status",
    "verify",
]

# Tracebacks then say rowmark.IdError, the name that users catch.
for _error in (RowmarkError, *RowmarkError.__subclasses__()):
    _error.__module__ = __name__
