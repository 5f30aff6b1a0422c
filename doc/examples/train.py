"""Data-parallel training that resumes exactly: torchrun ... train.py CHECKPOINT."""

import os
import signal
import sys
from pathlib import Path

import torch
import torch.distributed as dist

checkpoint = Path(sys.argv[1])
dist.init_process_group("gloo")
rank = dist.get_rank()

torch.manual_seed(0)
model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
start = 0
if checkpoint.exists():
    state = torch.load(checkpoint)
    model.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])
    start = state["step"]
if rank == 0:
    print(f"starting at step {start}")

for step in range(start, 40):
    if rank == 1 and str(step) == os.environ.get("KILL_AT_STEP"):  # The fault.
        os.kill(os.getpid(), signal.SIGKILL)

    # The step and the rank decide the batch, so a resumed run sees the same data.
    torch.manual_seed(step * dist.get_world_size() + rank)
    inputs = torch.randn(16, 8)
    loss = (model(inputs) - inputs.sum(dim=1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

    if rank == 0 and (step + 1) % 10 == 0:
        state = {"model": model.state_dict(), "optimizer": optimizer.state_dict()}
        draft = checkpoint.with_suffix(".draft")
        with draft.open("wb") as file:
            torch.save(state | {"step": step + 1}, file)
            file.flush()
            os.fsync(file.fileno())
        draft.replace(checkpoint)  # A kill leaves the old checkpoint or the new, never half.

dist.barrier()
dist.destroy_process_group()
