"""Real CUDA faults, on one real GPU that nothing else uses."""

import os
from collections import Counter

import pyarrow.parquet as pq
import pytest
import ray
from jobs import config, visible, write_input

import rowmark

pytestmark = pytest.mark.heavy
ALL = Counter(range(100))


@pytest.fixture(scope="module", autouse=True)
def _cluster():
    ray.init(address="local", include_dashboard=False)
    assert ray.cluster_resources().get("GPU") == 1, "Show Ray one GPU, with CUDA_VISIBLE_DEVICES."
    yield
    ray.shutdown()


def model(on_17=None, hundredths_for_each_row=0):
    """The weights fill most of the GPU, so a new worker loads only once the last one is gone."""

    class Model:
        def __init__(self):
            import torch

            self.torch, self.hundredth = torch, torch.cuda.mem_get_info()[1] // 100
            self.weights = torch.zeros(70 * self.hundredth, dtype=torch.uint8, device="cuda")
            self(dict(n=[0]))

        def __call__(self, batch):
            numbers = self.torch.tensor(batch["n"], device="cuda")
            activations = self.weights[: hundredths_for_each_row * self.hundredth].repeat(
                len(numbers)
            )
            if on_17 and 17 in batch["n"]:
                on_17(self.torch)
            numbers = (numbers + activations[:1].sum()).cpu()
            return {"n": numbers, "batch": [len(numbers)] * len(numbers)}

    return Model


FAULTS = {
    "an index out of range": (
        lambda torch: torch.zeros(4, device="cuda")[torch.tensor([9], device="cuda")],
        "device-side assert",
    ),
    "a kill": (lambda torch: os.kill(os.getpid(), 9), "WorkerCrashError"),
    "a kernel that runs for half a minute": (
        lambda torch: torch.cuda._sleep(60_000_000_000),
        "TimeoutError",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_only_the_row_that_causes_a_fault_fails(fault):
    cause, error = FAULTS[fault]
    settings = config(id_column="n", max_failed_rows=100, call_timeout_s=3)
    rowmark.run(write_input(), model(cause), "out", config=settings, batch_size=4, num_gpus=1)
    [failed] = rowmark.failed_rows("out").to_pylist()
    assert failed["id"] == 17
    assert error in failed["error"]
    assert visible("out") == ALL - Counter([17])


def test_a_batch_that_overfills_the_gpu_runs_in_halves():
    fn = model(hundredths_for_each_row=5)
    rowmark.run(write_input(), fn, "out", batch_size=16, num_gpus=1)
    assert visible("out") == ALL
    assert max(pq.read_table("out")["batch"].to_pylist()) == 4


def test_a_result_left_on_the_gpu_gets_the_remedy():
    def fn(batch):
        import torch

        return {"n": torch.tensor(batch["n"], device="cuda")}

    with pytest.raises(rowmark.SchemaError, match=r"column 'n'.*Tensor\.cpu\(\)"):
        rowmark.run(write_input(), fn, "out", num_gpus=1)
