"""The machine on which one page's examples run."""

import os
import sys
import tempfile
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

SETTINGS = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_AUTH_MODE": "disabled",
    # Ray notices a lost node in about 5 s instead of 20.
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "1000",
    # These two let several nodes, and several ranks, meet on a machine with only loopback.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
}
PROGRAMS = Path(__file__).parents[2] / ".venv/tools/bin"


@contextmanager
def readers_machine(bucket, venv=None):
    """Give one page's examples a folder and, on request, an empty bucket. Then end all that they
    started, including the orphans of the processes that they killed."""
    before = dict(os.environ)
    with tempfile.TemporaryDirectory(prefix="rm", ignore_cleanup_errors=True) as folder:
        python = Path(venv or sys.prefix, "bin")
        path = os.pathsep.join([str(python), os.environ["PATH"], str(PROGRAMS)])
        os.environ.update(
            SETTINGS, PATH=path, RAY_TMPDIR=folder, TMPDIR=folder, DOCTEST_PAGE=folder
        )
        os.environ.pop("RAY_ADDRESS", None)
        try:
            if bucket:
                from s3_server import S3Server  # In tests/support.

                os.environ.update(S3Server(Path(folder, "s3")).environment)
            yield folder
        finally:
            _end_processes(folder)
            os.environ.clear()
            os.environ.update(before)


def _end_processes(folder):
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.environ().get("DOCTEST_PAGE") == folder:
                for member in [process, *process.children(recursive=True)]:
                    member.kill()
