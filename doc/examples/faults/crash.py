import os
import signal
import tempfile
from pathlib import Path


def crash(times=1):
    """Return a function that kills its own process with SIGKILL, on its first calls."""
    calls = Path(tempfile.mkdtemp(), "calls")

    def maybe_die(*arguments):
        with calls.open("a") as file:
            file.write(".")
        if calls.stat().st_size <= times:
            os.kill(os.getpid(), signal.SIGKILL)

    return maybe_die
