"""Serve the workers while their Dataset runs, and wind them down on an error or a signal."""

import ctypes
import gc
import logging
import pickle
import signal
import threading
import time
from collections import deque
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import ray
from ray.data import Dataset

from rowmark._coordinator import Coordinator, Stop
from rowmark._progress import Progress, say
from rowmark._step import Stopped

GRACE_S = 10
_SETTINGS = {
    "enable_progress_bars": False,
    "print_on_execution_start": False,
    "max_errored_blocks": 0,  # Anything else lets Ray drop rows before we count them.
    "checkpoint_config": None,  # So does a second checkpoint.
    "execution_no_progress_timeout_s": -1,  # Ray sees no progress inside a long block.
}


@contextmanager
def settings(dataset: Dataset) -> Iterator[None]:
    """Adjust Ray Data for one execution. Its log file keeps everything; its console, warnings."""

    def only_warnings(line: logging.LogRecord) -> bool:
        # Errors reach the caller as exceptions, and the progress bar is ours.
        wanted = line.levelno == logging.WARNING and "Progress bars" not in str(line.msg)
        return wanted or not line.name.startswith("ray.data")

    with ExitStack() as undo:
        for name, value in _SETTINGS.items():
            undo.callback(setattr, dataset.context, name, getattr(dataset.context, name, value))
            setattr(dataset.context, name, value)
        for handler in logging.getLogger("ray.data").handlers:
            if isinstance(handler, logging.StreamHandler):
                handler.addFilter(only_warnings)
                undo.callback(handler.removeFilter, only_warnings)
        yield


@contextmanager
def _catching_signals(coordinator: Coordinator) -> Iterator[None]:
    def wind_down(number: int, frame: object) -> None:
        error = KeyboardInterrupt() if number == signal.SIGINT else SystemExit(128 + number)
        if isinstance(coordinator.error, KeyboardInterrupt):
            raise error  # A second Ctrl-C doesn't wait.
        coordinator.stop(error)

    with ExitStack() as undo:
        if threading.current_thread() is threading.main_thread():
            for number in (signal.SIGINT, signal.SIGTERM):
                undo.callback(
                    signal.signal, number, signal.signal(number, wind_down) or signal.SIG_DFL
                )
        yield


def supervise(steps: Dataset, mailbox: Any, coordinator: Coordinator, total: int | None) -> None:
    failures: list[BaseException] = []
    ended = threading.Event()

    def consume() -> None:
        with suppress(Stopped):
            try:
                # Not materialize(), which ends by polling every process, even a frozen one.
                deque(steps.iter_internal_ref_bundles(), maxlen=0)
            except Exception as error:
                failures.append(error)
            ended.set()
            if not coordinator.error:
                ray.wait([mailbox.wake.remote()], timeout=1)

    thread = threading.Thread(target=consume, daemon=True)
    progress = Progress(total)
    coordinator.watch.moved()
    thread.start()
    try:
        with _catching_signals(coordinator):
            _serve(mailbox, coordinator, progress, ended)
    finally:
        progress.close()
        if cancelled := not ended.is_set():
            ray.wait([mailbox.close.remote(pickle.dumps(Stop()))], timeout=1)
            # Ray Data has no call to cancel an execution, but it shuts one down when the thread
            # that waits for it raises.
            identity = ctypes.c_ulong(thread.ident or 0)
            ctypes.pythonapi.PyThreadState_SetAsyncExc(identity, ctypes.py_object(Stopped))
        thread.join(GRACE_S)
        if cancelled or failures:
            gc.collect()  # Ray's cancelled tasks form cycles that keep actors, and GPUs, in use.
    if isinstance(coordinator.error, KeyboardInterrupt | SystemExit):
        say(f"stopped by a signal, with {len(coordinator.committer.finished):,} rows committed")
    if coordinator.error or failures:
        raise coordinator.error or failures[0]


def _serve(
    mailbox: Any, coordinator: Coordinator, progress: Progress, ended: threading.Event
) -> None:
    answers: dict[bytes, bytes] = {}
    deadline, active = None, coordinator.watch.active
    while True:
        last_round = ended.is_set()
        exchange = mailbox.exchange.remote(
            answers, bool(coordinator.error), 0 if last_round else 0.2
        )
        while True:
            if coordinator.error:
                deadline = deadline or time.monotonic() + GRACE_S
            if deadline and time.monotonic() > deadline:
                return
            if ray.wait([exchange], timeout=0.5)[0]:
                break
        mail = ray.get(exchange)
        replies = coordinator.handle([pickle.loads(message) for _, message in mail])
        answers = {key: pickle.dumps(r) for (key, _), r in zip(mail, replies, strict=True) if key}
        progress.update(coordinator.rows_done)
        if last_round or (coordinator.error and not active):
            return
