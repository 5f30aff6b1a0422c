import os
import tempfile
import uuid

import plain
import pytest
from harness import BUCKET, S3Server, ray_environment
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, database=None, deadline=None)
settings.load_profile("seeded")


def pytest_configure(config):
    """Set Ray's environment before any test module imports it."""
    folder = tempfile.TemporaryDirectory(prefix="rm", ignore_cleanup_errors=True)
    config.add_cleanup(folder.cleanup)
    os.environ.update(ray_environment(folder.name))
    os.environ["PYTHONPATH"] = os.path.dirname(__file__)  # Workers import jobs.py.


@pytest.fixture(autouse=True)
def _in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def no_ray(monkeypatch):
    """Run the real driver, step and committer in this process."""
    plain.install(monkeypatch)


@pytest.fixture(scope="session")
def s3(tmp_path_factory):
    server = S3Server(tmp_path_factory.mktemp("s3") / "data")
    os.environ.update(server.environment)
    yield server
    server.stop()


@pytest.fixture(params=["disk", "s3"])
def place(request, tmp_path):
    """The URL of an empty folder, on each kind of storage."""
    if request.param == "disk":
        return str(tmp_path)
    request.getfixturevalue("s3")
    return f"s3://{BUCKET}/{uuid.uuid4().hex}"


@pytest.fixture(scope="module")
def cluster(s3):
    """One Ray cluster for a whole module. Gives its address."""
    import ray

    context = ray.init(address="local", num_cpus=3, num_gpus=1, include_dashboard=False)
    yield context.address_info["gcs_address"]
    ray.shutdown()


def pytest_terminal_summary(terminalreporter):
    reports = [report for group in terminalreporter.stats.values() for report in group]
    ends = [report for report in reports if getattr(report, "when", None) == "teardown"]
    if points := sum(dict(report.user_properties).get("crash_points", 0) for report in ends):
        terminalreporter.write_line(f"The sweep checked {points:,} crash points.")
