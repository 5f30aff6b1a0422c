"""Real parts for the examples, tests and benchmarks: an S3 server, waits and kills."""

import os
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
PROGRAMS = ROOT / ".venv/tools/bin"
BUCKET = "my-bucket"
EXAMPLE_SETTINGS = {
    # Ray notices a lost node in about 5 s instead of 20.
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "1000",
    # These two let several nodes, and several ranks, meet on a machine with only loopback.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
}


def wait_until(condition, what, timeout=120):
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        if time.monotonic() > deadline:
            raise TimeoutError(f"Waited {timeout} s for {what}")
        time.sleep(0.05)
    return result


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def kill_tree(pid):
    """SIGKILL a process and everything that it started, as the loss of a machine does."""
    with suppress(psutil.NoSuchProcess):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                process.kill()


def ray_environment(folder):
    """Keep Ray's files, and its search for a running cluster, away from the user's own."""
    return {
        "RAY_TMPDIR": str(folder),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "disabled",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }


@contextmanager
def readers_machine(bucket):
    """Give one page's examples a folder and, on request, an empty bucket. Then end all that they
    started, including the orphans of the processes that they killed."""
    before = dict(os.environ)
    with tempfile.TemporaryDirectory(prefix="rm", ignore_cleanup_errors=True) as folder:
        os.environ.update(EXAMPLE_SETTINGS | ray_environment(folder))
        os.environ.update(TMPDIR=folder, ROWMARK_PAGE=folder)
        os.environ.pop("RAY_ADDRESS", None)
        try:
            if bucket:
                os.environ.update(S3Server(Path(folder, "s3")).environment)
            yield folder
        finally:
            for process in psutil.process_iter():
                with suppress(psutil.Error):
                    if process.environ().get("ROWMARK_PAGE") == folder:
                        kill_tree(process.pid)
            os.environ.clear()
            os.environ.update(before)


class S3Server:
    """MinIO on loopback, with one empty bucket."""

    key, secret = "example-key-id", "example-secret-key"

    def __init__(self, folder):
        self.folder, self.port = Path(folder), free_port()
        (self.folder / BUCKET).mkdir(parents=True, exist_ok=True)
        self.endpoint = f"http://127.0.0.1:{self.port}"
        self.environment = {
            "AWS_ENDPOINT_URL": self.endpoint,
            "AWS_ACCESS_KEY_ID": self.key,
            "AWS_SECRET_ACCESS_KEY": self.secret,
            "AWS_REGION": "us-east-1",
            "AWS_DEFAULT_REGION": "us-east-1",
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        self.start()

    def start(self):
        settings = {"MINIO_ROOT_USER": self.key, "MINIO_ROOT_PASSWORD": self.secret}
        settings |= {"MINIO_BROWSER": "off", "MINIO_UPDATE": "off", "HOME": str(self.folder.parent)}
        self.process = subprocess.Popen(
            [PROGRAMS / "minio", "server", "--address", f"127.0.0.1:{self.port}", self.folder],
            env=os.environ | settings,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        wait_until(self._ready, "MinIO to start")

    def stop(self):
        self.process.kill()
        self.process.wait()

    def _ready(self):
        with suppress(OSError), urllib.request.urlopen(f"{self.endpoint}/minio/health/cluster"):
            return True
        return False
