"""Wait for real processes, kill them, and keep them apart from the user's own."""

import os
import socket
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil

ROOT = Path(__file__).parents[2]
PROGRAMS = ROOT / ".venv/tools/bin"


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


def kill_node(cluster, node):
    for processes in node.all_processes.values():
        for info in processes:
            kill_tree(info.process.pid)
    cluster.remove_node(node, allow_graceful=False)


def ray_environment(folder):
    """Keep Ray's files, and its search for a running cluster, away from the user's own."""
    return {
        "RAY_TMPDIR": str(folder),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_AUTH_MODE": "disabled",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }
