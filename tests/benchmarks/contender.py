"""Run one job in a new cluster, and save how long it took: python contender.py SETTINGS."""

import json
import logging
import os
import sys
import time
from pathlib import Path

import ray
import ray.data


def work(job):
    """Return the function that every contender applies."""
    if job["fn"] == "model":
        import embed

        ray.cloudpickle.register_pickle_by_value(embed)
        return embed.Embed
    calls = job["fn"] == "slow" and job["folder"]

    def fn(batch):
        if calls:
            time.sleep(0.002 * len(batch["n"]))
            with open(f"{calls}/calls", "a") as file:
                file.write("." * len(batch["n"]))
        return {**batch, "double": batch["n"] * 2}

    return fn


def ray_data(job, out, checkpoint):
    from ray.data.checkpoint import CheckpointConfig

    if job["engine"] == "built-in":
        ids = {"id_column": "id"} if job["ids"] else {"generated_id_column": "row"}
        ray.data.DataContext.get_current().checkpoint_config = CheckpointConfig(
            **ids, checkpoint_path=checkpoint, delete_checkpoint_on_success=False
        )
    rows = ray.data.read_parquet(job["files"])
    if job["fn"] == "model":
        rows = rows.repartition(target_num_rows_per_block=job["block_rows"])
    rows.map_batches(work(job), batch_size=job["batch_size"], **pool(job)).write_parquet(out)


def daft(job, out, checkpoint):
    import daft

    daft.set_runner_ray()
    fn = work(job)

    @daft.func.batch(return_dtype=daft.DataType.int64(), batch_size=job["batch_size"])
    def double(numbers):
        return fn({"n": numbers.to_arrow().to_numpy()})["double"]

    config = daft.CheckpointConfig(
        store=daft.CheckpointStore(f"file://{checkpoint}"),
        on="id",
        settings=daft.KeyFilteringSettings(num_workers=2, cpus_per_worker=0.25),
    )
    rows = daft.read_parquet(job["files"], checkpoint=config)
    rows.with_column("double", double(rows["n"])).write_parquet(out)


def rowmark(job, out, checkpoint):
    import rowmark

    config = rowmark.CheckpointConfig(
        id_column="id" if job["ids"] else None,
        checkpoint_path=checkpoint,
        commit_interval_s=job.get("interval", 30),
    )
    size = job["batch_size"] or 1 << 17
    source = ray.data.read_parquet(job["files"]) if job.get("dataset") else job["files"]
    rowmark.run(source, work(job), out, config=config, batch_size=size, **pool(job))


def pool(job):
    return {"compute": ray.data.ActorPoolStrategy(size=2)} if job["fn"] == "model" else {}


if __name__ == "__main__":
    job = json.loads(sys.argv[1])
    if job.get("task_per_file"):
        os.environ["RAY_DATA_PARQUET_BIN_PACKING_BYTES"] = "1"
    ray.init(num_cpus=job["cpus"], include_dashboard=False, logging_level=logging.ERROR)
    folder = Path(job["folder"])
    (folder / "started").touch()
    start = time.perf_counter()
    engine = {"daft": daft, "rowmark": rowmark}.get(job["engine"], ray_data)
    engine(job, f"{folder}/out", f"{folder}/checkpoint")
    (folder / "seconds").write_text(str(time.perf_counter() - start))
