"""The entry point: check the arguments, then hand over to the driver."""

from __future__ import annotations

import functools
import inspect
import os
import sys
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, cast

import pyarrow as pa

from rowmark._batches import FORMATS
from rowmark._checkpoint import Checkpoint
from rowmark._config import CheckpointConfig, Report, id_columns, require
from rowmark._driver import Driver, Engine
from rowmark._errors import ConfigError
from rowmark._files import find_files
from rowmark._job import describe_job
from rowmark._step import Work
from rowmark._storage import Location

if TYPE_CHECKING:
    from ray.data import ActorPoolStrategy, Dataset, TaskPoolStrategy


def run(
    source: str | os.PathLike[str] | Sequence[str | os.PathLike[str]] | Dataset,
    fn: Callable[..., Any] | None,
    output: str | os.PathLike[str],
    *,
    config: CheckpointConfig | None = None,
    pipeline: Callable[[Dataset], Dataset] | None = None,
    schema: pa.Schema | None = None,
    batch_size: int = 256,
    batch_format: Literal["numpy", "pandas", "pyarrow"] = "numpy",
    fn_kwargs: Mapping[str, Any] | None = None,
    fn_constructor_kwargs: Mapping[str, Any] | None = None,
    compute: ActorPoolStrategy | TaskPoolStrategy | None = None,
    num_cpus: float | None = None,
    num_gpus: float | None = None,
    memory: float | None = None,
    resources: Mapping[str, float] | None = None,
    accelerator_type: str | None = None,
    label_selector: Mapping[str, str] | None = None,
    runtime_env: Mapping[str, Any] | None = None,
) -> Report:
    """Apply ``fn`` to every unfinished row of ``source``, and write each row's output once.

    To resume after a failure, make the same call again, on a cluster of any size. Without a
    cluster, Ray starts on the local machine. The options from ``compute`` onward mean what they
    mean to Ray Data's ``map_batches``.

    Args:
        source: A file, folder or glob of Parquet or JSON Lines, a list of those, or a Ray
            ``Dataset`` that gives the same rows each time. A ``Dataset`` needs ``id_column``.
        fn: A function, or a class that each worker builds once. It takes a batch, and returns or
            yields batches of any length. ``None`` writes rows as they come.
        output: A local or ``s3://`` folder, which ends up holding plain Parquet files.
        config: How to identify rows, where to keep progress and when to give up.
        pipeline: Ray Data stages that run on the unfinished rows before ``fn``. They must keep
            ``id_column`` and give one row out for each row in.
        schema: The types of some or all output columns. The first part decides the others.
        batch_size: The most rows in one call of ``fn``.
        batch_format: What ``fn`` takes: a dict of NumPy arrays, a DataFrame or an Arrow table.
        fn_kwargs: Keyword arguments for each call of ``fn``.
        fn_constructor_kwargs: Keyword arguments for the constructor, if ``fn`` is a class.
        compute: The size of the worker pool. The default grows to fill the cluster.
        num_cpus: CPUs for each worker.
        num_gpus: GPUs for each worker.
        memory: Bytes of memory to reserve for each worker.
        resources: Custom resources for each worker.
        accelerator_type: The kind of GPU that workers need.
        label_selector: Labels that a worker's node must have.
        runtime_env: The workers' runtime environment.

    Returns:
        The counts for this run.

    Raises:
        RowmarkError: The job can't go on, or going on could give a wrong result.
        KeyboardInterrupt: On Ctrl-C, once workers have committed what they hold.
        SystemExit: On SIGTERM, likewise, with status 143.
    """
    config = config or CheckpointConfig()
    require(
        isinstance(config, CheckpointConfig), "config", type(config), "rowmark's CheckpointConfig"
    )
    require(fn is None or callable(fn), "fn", fn, "a function, a class or None")
    call = fn.__call__ if isinstance(fn, type) else fn
    waits = inspect.iscoroutinefunction(call) or inspect.isasyncgenfunction(call)
    require(not waits, "fn", "async def ...", "a plain function, which may call asyncio.run")
    require(pipeline is None or callable(pipeline), "pipeline", pipeline, "a function")
    require(isinstance(batch_size, int) and batch_size > 0, "batch_size", batch_size, "1 or more")
    require(batch_format in FORMATS, "batch_format", batch_format, f"one of {FORMATS}")
    require(isinstance(schema, pa.Schema | None), "schema", schema, "a pyarrow.Schema")
    if fn_constructor_kwargs and not isinstance(fn, type):
        raise ConfigError("fn_constructor_kwargs needs a class as fn. Use fn_kwargs instead.")
    ray_data = sys.modules.get("ray.data")  # Whoever holds a Dataset has imported this.
    is_dataset = ray_data is not None and isinstance(source, ray_data.Dataset)
    if (is_dataset or pipeline) and not config.id_column:
        raise ConfigError(
            f"A {'Dataset' if is_dataset else 'pipeline'} has no stable row positions. "
            "Pass config=CheckpointConfig(id_column=...)."
        )

    files = None
    if not is_dataset:
        paths = list(source) if isinstance(source, list | tuple) else [source]
        valid = bool(paths) and all(isinstance(path, str | os.PathLike) for path in paths)
        require(valid, "source", type(source), "a path, a list of paths or a ray.data.Dataset")
        own = [output, config.checkpoint_path or output]
        files = find_files(cast("list[Location]", paths), config.storage_options, own)
    checkpoint = Checkpoint.claim(output, config.checkpoint_path, config.storage_options)
    arguments: dict[str, Any] = {
        "fn_kwargs": fn_kwargs or {},
        "fn_constructor_kwargs": fn_constructor_kwargs or {},
    }
    work = Work(fn, checkpoint.output, config, "", schema, batch_size, batch_format, **arguments)
    options = {
        "compute": compute,
        "num_cpus": num_cpus,
        "num_gpus": num_gpus,
        "memory": memory,
        "resources": resources,
        "accelerator_type": accelerator_type,
        "label_selector": label_selector,
        "runtime_env": runtime_env,
    }
    options = {name: value for name, value in options.items() if value is not None}
    engine = functools.partial(
        start_engine, source if is_dataset else None, pipeline, id_columns(config), options
    )
    job = describe_job(fn, arguments, config)
    return Driver(checkpoint, job, work, files, functools.cache(engine)).run()


def start_engine(*arguments: Any) -> Engine:
    """Import and start Ray only now, when there is work for it."""
    from rowmark._ray.engine import RayEngine

    return RayEngine(*arguments)
