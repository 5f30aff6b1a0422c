"""A head whose state is in Valkey, on machines that share no folder."""

import os
import secrets
import subprocess
import sys
import tempfile

import pytest
from harness import ending_new_processes
from manual import fix
from processes import PROGRAMS, free_port, kill_tree

COUNT = """import sys, ray
ray.init(address=sys.argv[1], namespace="service")
@ray.remote(num_cpus=1)
class Counter:
    count = 0
    def add(self):
        self.count += 1
        return self.count
counter = Counter.options(name="counter", lifetime="detached", get_if_exists=True).remote()
print(ray.get(counter.add.remote(), timeout=90))"""
NAMES = """import sys, ray
ray.init(address=sys.argv[1], namespace="service")
print(ray.util.list_named_actors())"""
TOKEN, PASSWORD = secrets.token_hex(32), "example-password"


@pytest.fixture
def new_machine(monkeypatch):
    with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as root, ending_new_processes():

        def move():
            monkeypatch.setenv("HOME", folder := tempfile.mkdtemp(dir=root))
            monkeypatch.setenv("RAY_TMPDIR", folder)

        yield move


def test_the_state_outlives_two_heads_and_another_cluster_does_not_see_it(new_machine):
    copied, redis, port = fix("tips/head", "def start_head"), free_port(), free_port()
    valkey = ["--port", str(redis), "--bind", "127.0.0.1", "--requirepass", PASSWORD]
    valkey += ["--set-proc-title", "no"]  # A title erases the variable that the clean-up looks for.
    subprocess.Popen([PROGRAMS / "valkey-server", *valkey], stdout=subprocess.DEVNULL)

    def start_head(name, port=port):
        new_machine()
        options = ["--include-dashboard=false", f"--redis-password={PASSWORD}"]
        return copied.start_head(port, TOKEN, f"127.0.0.1:{redis}", name, *options)

    def drive(program, port=port):
        command = [sys.executable, "-c", program, f"127.0.0.1:{port}"]
        environment = os.environ | {"RAY_AUTH_TOKEN": TOKEN}
        return subprocess.check_output(command, env=environment, text=True).splitlines()[-1]

    head = start_head("ours")
    new_machine()
    worker = copied.start_node(TOKEN, f"--address=127.0.0.1:{port}", "--num-cpus=1")
    assert drive(COUNT) == "1"
    for count in ["2", "3"]:
        kill_tree(head.pid)
        head = start_head("ours")
        assert drive(COUNT) == count

    kill_tree(head.pid)
    kill_tree(worker.pid)
    start_head("theirs", other_port := free_port())
    assert drive(NAMES, other_port) == "[]"
