"""Build the Dataset that does a run's work."""

import logging
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import pyarrow as pa
import ray
import ray.data
from ray.data import ActorPoolStrategy, Dataset
from ray.data.dataset import MaterializedDataset
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from rowmark._checkpoint import STAGED
from rowmark._coordinator import Coordinator
from rowmark._errors import ConfigError, PipelineError, StorageError
from rowmark._keys import Block, id_keys, refuse_duplicates
from rowmark._log import entry_name
from rowmark._plan import Split, rows_per_block
from rowmark._ray import stages
from rowmark._ray.mailbox import RayLink, open_mailbox
from rowmark._ray.supervise import settings, supervise
from rowmark._rowsets import row_set
from rowmark._stage import check_shared
from rowmark._step import Work
from rowmark._storage import A, B, LocalStore, Store, in_threads

IN_DRIVER_BYTES = 256 << 20


class RayEngine:
    def __init__(
        self,
        dataset: Dataset | None,
        pipeline: Callable[[Dataset], Dataset] | None,
        ids: Sequence[str],
        options: dict[str, Any],
    ) -> None:
        self._dataset, self._pipeline, self._ids, self._options = dataset, pipeline, ids, options
        gpus = options.get("num_gpus", 0)
        needs = {"CPU": options.get("num_cpus", 0 if gpus else 1), "GPU": gpus}
        needs |= {"memory": options.get("memory", 0), **options.get("resources", {})}
        self._needs = {name: amount for name, amount in needs.items() if amount}
        if not ray.is_initialized():
            ray.init(logging_level=logging.WARNING)

    def _room(self, resources: dict[str, float]) -> int:
        return int(min((resources.get(k, 0) / v for k, v in self._needs.items()), default=1))

    def workers(self) -> int:
        compute = self._options.get("compute")
        limit = getattr(compute, "max_size", None) or getattr(compute, "size", None)
        return int(limit if limit and limit < 1e9 else max(1, self._room(ray.cluster_resources())))

    def map(self, call: Callable[[A], B], items: list[A]) -> Iterator[B]:
        @ray.remote
        def survey(item: A) -> B:
            return call(item)

        def fetch(item: A) -> B:
            try:
                return ray.get(survey.remote(item))
            except ray.exceptions.RayTaskError as error:
                raise error.cause from None

        return in_threads(fetch, items, min(256, 2 * int(ray.cluster_resources().get("CPU", 1))))

    def blocks(self, *, whole: bool = False) -> Iterator[Block]:
        assert self._dataset is not None
        with settings(self._dataset):
            dataset = self._dataset if whole else self._dataset.select_columns(list(self._ids))
            for rows in dataset.iter_batches(batch_size=None, batch_format="pyarrow"):
                if isinstance(rows, pa.Table) and len(rows):
                    yield Block(rows, id_keys(rows, self._ids)[1], self._ids)

    def execute(self, coordinator: Coordinator, work: Work, splits: list[Split] | None) -> None:
        self._check_nodes(coordinator, work, splits)
        source = self._dataset
        parcels: Sequence[Iterable[Block]] | None = splits
        if isinstance(source, MaterializedDataset) and source.size_bytes() < IN_DRIVER_BYTES:
            parcels = self._admit_here(coordinator, work)
            if not parcels:
                return
        mailbox = open_mailbox()
        try:
            link = RayLink(mailbox)
            if parcels:
                items = [
                    {"parcel": pickle.dumps(stages.Parcel(str(n), p))}
                    for n, p in enumerate(parcels)
                ]
                source = ray.data.from_items(items, override_num_blocks=len(items))
            assert source is not None
            with settings(source):
                if not parcels:
                    arguments = (
                        link,
                        self._ids,
                        self.workers(),
                        work.batch_size,
                        bool(self._pipeline),
                    )
                    source = _stage(source, stages.admit, *arguments)
                if self._pipeline:
                    if splits:
                        source = _stage(source, stages.read, link, work.batch_size)
                    source = self._through_pipeline(source, link)
                steps = self._steps(source, work, link, len(parcels) if parcels else 1)
                total = coordinator.books.admitted if parcels else None
                supervise(steps, mailbox, coordinator, total)
        finally:
            ray.kill(mailbox)

    def _admit_here(self, coordinator: Coordinator, work: Work) -> list[list[Block]]:
        """Check and filter a small Dataset in the driver, before any worker starts."""
        books, blocks = coordinator.books, list(self.blocks(whole=True))
        refuse_duplicates(blocks)
        todo: list[Block] = []
        for block in blocks:
            rows = books.admit(id_keys(block.rows[:1], self._ids)[0], row_set(block.keys))
            if not (block := block.where(rows.contains(block.keys))):
                continue
            if todo and todo[-1].rows.schema == block.rows.schema and len(todo[-1]) < 1 << 16:
                block = todo.pop() + block
            todo.append(block)
        checkpoint = coordinator.committer.checkpoint
        checkpoint.append("plan", total=checkpoint.ledger.rows_finished + books.admitted)
        size = rows_per_block(books.admitted, self.workers(), work.batch_size)
        if self._pipeline:
            size = min(size, stages.PIPELINE_BATCHES * work.batch_size)
        return [[piece] for block in todo for piece in stages.slices(block, size)]

    def _through_pipeline(self, parcels: Dataset, link: RayLink) -> Dataset:
        assert self._pipeline is not None
        enter: Any = stages.enter_pipeline
        rows = self._pipeline(parcels.map_batches(enter, batch_size=None, batch_format="pyarrow"))
        if not isinstance(rows, Dataset):
            raise PipelineError(f"The pipeline returned {type(rows).__name__}. Return a Dataset.")
        return _stage(rows, stages.leave_pipeline, link, self._ids)

    def _steps(self, parcels: Dataset, work: Work, link: RayLink, count: int) -> Dataset:
        options: dict[str, Any] = self._options | {"batch_size": 1, "batch_format": "pyarrow"}
        pool = isinstance(options.get("compute"), ActorPoolStrategy)
        if not isinstance(work.fn, type) and not pool:
            task: Any = stages.work_on
            return parcels.map_batches(task, fn_args=(work, link), **options)
        if "compute" not in options:  # Start at full size, unless earlier stages need the CPUs.
            size = 1 if self._pipeline else min(count, self.workers())
            options["compute"] = ActorPoolStrategy(min_size=1, initial_size=size)
        elif not pool:
            raise ConfigError("A class as fn needs actors. Pass compute=ActorPoolStrategy(...).")
        return parcels.map_batches(stages.Worker, fn_constructor_args=(work, link), **options)

    def _check_nodes(
        self, coordinator: Coordinator, work: Work, splits: list[Split] | None
    ) -> None:
        """Make sure that each node with room for a worker sees the driver's local paths."""
        checkpoint = coordinator.committer.checkpoint
        files = [
            (work.output, STAGED.format(work.marker)),
            (checkpoint.store, entry_name(checkpoint.ledger.epoch)),
            *(
                (split.pieces[0].file.store, split.pieces[0].file.info.name)
                for split in (splits or [])[:1]
            ),
        ]
        local = [(store, name) for store, name in files if isinstance(store, LocalStore)]
        here = ray.get_runtime_context().get_node_id()
        nodes = [n for n in ray.nodes() if n["Alive"] and n["NodeID"] != here]  # type: ignore[no-untyped-call]
        probe: Any = ray.remote(_probe)
        probes = [
            probe.options(
                num_cpus=0,
                runtime_env=self._options.get("runtime_env"),
                scheduling_strategy=NodeAffinitySchedulingStrategy(node["NodeID"], soft=True),
            ).remote(local)
            for node in nodes
            if local and self._room(node["Resources"])
        ]
        # A node that is slow or dying gets its check later, when a worker starts on it.
        for ready in ray.wait(probes, num_returns=len(probes), timeout=20)[0] if probes else ():
            with suppress(ray.exceptions.RayError):
                if error := ray.get(ready):
                    raise error


def _probe(files: list[tuple[Store, str]]) -> Exception | None:
    try:
        for store, name in files:
            check_shared(store, name)
    except StorageError as error:
        return error
    return None


def _stage(dataset: Dataset, stage: Any, *arguments: Any) -> Dataset:
    """Add a stage that yields parcels, and give each parcel a block of its own."""
    parcels = dataset.map_batches(stage, batch_size=None, batch_format="pyarrow", fn_args=arguments)
    return parcels.repartition(target_num_rows_per_block=1)
