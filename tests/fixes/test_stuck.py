import ctypes
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import ray
from attempts import Attempts, die, has_ended
from manual import fix
from processes import kill_node, wait_until
from ray.cluster_utils import Cluster
from ray.exceptions import GetTimeoutError, TaskCancelledError

pytestmark = pytest.mark.timeout(120)
PAGE = "tips/stuck"


@pytest.fixture(scope="module", autouse=True)
def cluster(_as_on_the_page):
    head = {"num_cpus": 2, "num_gpus": 1, "resources": {"disk": 1}, "include_dashboard": False}
    cluster = Cluster(True, head_node_args=head, shutdown_at_exit=False)
    ray.init(address=cluster.address)
    yield cluster
    ray.shutdown()
    cluster.shutdown()


def hang(attempts):
    attempts.begin()
    time.sleep(3600)


def wait_for_the_end_of(pids):
    assert pids
    wait_until(lambda: all(map(has_ended, pids)), "the processes to end", timeout=20)


def reject():
    raise ValueError("bad input")


class TestRunIfItFits:
    @pytest.fixture
    def run(self):
        return fix(PAGE, "def run_if_it_fits").run_if_it_fits

    def test_asks_ray_for_all_that_it_checks(self, run):
        needs = {"CPU": 2, "GPU": 0.5, "memory": 1e8, "disk": 1}
        assert run(lambda: ray.get_runtime_context().get_assigned_resources(), needs) == needs

    def test_needs_no_gpu_and_passes_arguments(self, run):
        assert run(lambda a, b: (a - b, ray.get_gpu_ids()), {}, 5, 3) == (2, [])

    @pytest.mark.parametrize("needs", [{"CPU": 99}, {"memory": 1e13}, {"GPU": 1, "tpu": 1}])
    def test_fails_on_any_resource_that_no_node_has(self, run, needs):
        with pytest.raises(RuntimeError, match="No node has"):
            run(lambda: 1, needs, wait_s=0)

    def test_waits_past_the_deadline_for_a_slow_task(self, run):
        assert run(lambda: time.sleep(2) or "finished", {}, wait_s=0) == "finished"

    def test_raises_the_tasks_own_error(self, run):
        with pytest.raises(ValueError, match="bad input"):
            run(lambda: reject(), {})

    def test_counts_the_cpu_that_every_task_takes(self, run, cluster):
        cluster.add_node(num_cpus=0, resources={"beside_no_cpu": 1})
        with pytest.raises(RuntimeError, match="No node has"):
            run(lambda: 1, {"beside_no_cpu": 1}, wait_s=0)

    def test_uses_a_late_node_and_its_replacement_but_revives_no_failed_task(self, run, cluster):
        given_up, attempts, needs = Attempts("given up"), Attempts(), {"late": 1}
        with pytest.raises(RuntimeError, match="No node has"):
            run(lambda: given_up.begin(), needs, wait_s=0)

        def work():
            if attempts.begin() == 1:
                time.sleep(3600)
            return "finished"

        with ThreadPoolExecutor() as threads:
            result = threads.submit(run, work, needs, wait_s=60)
            node = cluster.add_node(num_cpus=1, resources=needs)
            wait_until(attempts.pids, "the first attempt")
            kill_node(cluster, node)
            node = cluster.add_node(num_cpus=1, resources=needs)
            assert result.result() == "finished"
        kill_node(cluster, node)
        assert len(given_up) == 0

    def test_fails_when_the_only_fitting_node_dies_under_the_task(self, run, cluster):
        attempts = Attempts()
        node = cluster.add_node(num_cpus=1, resources={"only": 1})
        with ThreadPoolExecutor() as threads:
            result = threads.submit(run, lambda: hang(attempts), {"only": 1}, wait_s=1)
            wait_until(attempts.pids, "the task")
            kill_node(cluster, node)
            with pytest.raises(RuntimeError, match="No node has"):
                result.result()


class TestNestedGet:
    @pytest.fixture
    def evaluate(self):
        return fix(PAGE, "def evaluate").evaluate

    def test_finishes_with_more_parents_than_cpus_and_gpus(self, evaluate):
        assert ray.get([evaluate.remote([n]) for n in range(3)]) == [0, 2, 4]

    def test_frees_the_gpu_after_a_childs_error(self, evaluate):
        with pytest.raises(TypeError, match="NoneType"):
            ray.get(evaluate.remote([None]))
        assert ray.get(evaluate.remote([1])) == 2

    def test_survives_a_child_that_dies_twice(self, evaluate):
        attempts = Attempts()

        class Item:
            def __mul__(self, factor):
                return die() if attempts.begin() <= 2 else factor

        assert ray.get(evaluate.remote([Item()])) == 2


class TestGetOrGiveUp:
    @pytest.fixture
    def get(self):
        return fix(PAGE, "def get_or_give_up").get_or_give_up

    def test_passes_on_a_result_of_none_and_an_error(self, get):
        assert get(ray.remote(lambda: None).remote(), 60) is None
        with pytest.raises(ValueError, match="bad input"):
            get(ray.remote(reject).remote(), 60)

    def test_ends_native_code_that_holds_the_interpreter(self, get):
        attempts = Attempts()

        @ray.remote
        def native():
            attempts.begin()
            ctypes.PyDLL(None).sleep(3600)

        reference = native.remote()
        pids = wait_until(attempts.pids, "the task")
        with pytest.raises(GetTimeoutError):
            get(reference, 0.2)
        wait_for_the_end_of(pids)
        with pytest.raises(TaskCancelledError):
            ray.get(reference)
        assert len(attempts) == 1

    def test_ends_the_tasks_child_task_and_child_process(self, get):
        attempts = Attempts()

        @ray.remote
        def parent():
            process = subprocess.Popen(["sleep", "3600"])
            ray.get(ray.remote(hang).remote(attempts))
            process.wait()

        reference = parent.remote()
        [child_task] = wait_until(attempts.pids, "the child task")
        [child_process] = [
            process.pid
            for process in psutil.Process().children(recursive=True)
            if process.name() == "sleep"
        ]
        with pytest.raises(GetTimeoutError):
            get(reference, 0.1)
        wait_for_the_end_of([child_task, child_process])

    def test_withdraws_a_task_that_has_not_started(self, get):
        reference = ray.remote(num_gpus=99)(lambda: 1).remote()
        with pytest.raises(GetTimeoutError):
            get(reference, 0.1)
        with pytest.raises(TaskCancelledError):
            ray.get(reference, timeout=20)

    def test_an_actors_call_needs_ray_kill(self, get):
        attempts, actor = Attempts(), Runner.remote()
        reference = actor.run.remote(hang, attempts)
        pids = wait_until(attempts.pids, "the call")
        with pytest.raises(ValueError, match="force=True"):
            get(reference, 0.1)
        ray.kill(actor)
        wait_for_the_end_of(pids)


@ray.remote(num_cpus=0)
class Runner:
    def run(self, function, *args):
        return function(*args)


def submits(*functions):
    """Return a ``submit`` that starts each function in turn, and the references so far."""
    references = []

    def submit():
        references.append(ray.remote(max_retries=0)(functions[len(references)]).remote())
        return references[-1]

    return submit, references


class TestGetWithBackup:
    @pytest.fixture
    def get(self):
        return fix(PAGE, "def get_with_backup").get_with_backup

    def test_starts_no_copy_of_a_task_that_ends_in_time(self, get):
        assert get(submits(lambda: "first")[0], 60, 600) == "first"
        with pytest.raises(ValueError, match="bad input"):
            get(submits(reject)[0], 60, 600)

    @pytest.mark.parametrize("fault", [reject, die])
    @pytest.mark.parametrize("failing", [0, 1], ids=["original", "copy"])
    def test_one_failure_leaves_the_other_to_finish(self, get, failing, fault):
        started, failed = Attempts(), Path("failed").resolve()

        def fails():
            started.begin()
            wait_until(lambda: len(started) == 2, "both copies")
            fault()

        def succeeds():
            started.begin()
            wait_until(failed.exists, "the other's failure")
            time.sleep(0.3)  # So that the caller meets the failure first.
            return "finished"

        submit, references = submits(*([succeeds, fails] if failing else [fails, succeeds]))
        with ThreadPoolExecutor() as threads:
            result = threads.submit(get, submit, 0.01, 60)
            wait_until(lambda: len(references) == 2, "the copy")
            ray.wait([references[failing]])
            failed.touch()
            assert result.result() == "finished"

    def test_raises_when_both_fail(self, get):
        started = Attempts()

        def fails():
            started.begin()
            wait_until(lambda: len(started) == 2, "both copies")
            reject()

        with pytest.raises(ValueError, match="bad input"):
            get(submits(fails, fails)[0], 0.01, 60)

    def test_ends_the_slower_one(self, get):
        slow = Attempts()
        submit, _ = submits(lambda: hang(slow), lambda: wait_until(slow.pids, "the original"))
        wait_for_the_end_of(get(submit, 0.01, 60))

    def test_cancels_both_when_both_hang(self, get):
        submit, references = submits(lambda: time.sleep(3600), lambda: time.sleep(3600))
        with pytest.raises(TimeoutError, match="No copy succeeded"):
            get(submit, 0.01, 1)
        assert len(references) == 2
        for reference in references:
            with pytest.raises(TaskCancelledError):
                ray.get(reference, timeout=20)

    def test_leaves_no_task_behind_when_the_copy_cannot_be_submitted(self, get):
        submit, references = submits(lambda: time.sleep(3600))
        with pytest.raises(IndexError):
            get(submit, 0.01, 60)
        with pytest.raises(TaskCancelledError):
            ray.get(references[0], timeout=20)

    def test_returns_the_result_of_an_actors_call(self, get):
        slow, fast = Runner.remote(), Runner.remote()
        calls = iter([(slow, time.sleep, 3600), (fast, str, "finished")])

        def submit():
            actor, function, argument = next(calls)
            return actor.run.remote(function, argument)

        assert get(submit, 0.01, 60) == "finished"
        ray.kill(slow)
