"""Where the examples run: an empty folder, an S3 bucket and, on request, a Ray cluster."""

import os
import subprocess
import sys
import tempfile
import threading
import uuid
from contextlib import suppress
from pathlib import Path

from sphinx.ext import doctest

TORCH_PAGE = "tips/training"
SETTINGS = {
    # Ray notices a lost node in about 5 s instead of 20.
    "RAY_health_check_initial_delay_ms": "0",
    "RAY_health_check_period_ms": "1000",
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
    "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
}
_root = None


def enter():
    """Give an example an empty folder."""
    os.chdir(tempfile.mkdtemp(dir=_root))


def start_ray(share=False):
    """Start one cluster for a page. Its GPU is a logical one, with no hardware behind it."""
    import ray

    if not ray.is_initialized():
        ray.init("local", num_cpus=2, num_gpus=1, include_dashboard=False, log_to_driver=False)
    if share:  # With the scripts that the page starts.
        os.environ["RAY_ADDRESS"] = ray.get_runtime_context().gcs_address


def write(name, text):
    Path(name).write_text(text)


def write_reviews(folder, rows=1000, files=4):
    import pyarrow as pa
    import pyarrow.fs
    import pyarrow.parquet as pq

    system, path = pyarrow.fs.FileSystem.from_uri(
        folder if "://" in folder else Path(folder).resolve()
    )
    system.create_dir(path)
    for index in range(files):
        ids = range(index * rows // files, (index + 1) * rows // files)
        texts = [
            f"Review {n}. " + ["Good.", "Broke in a week.", "Too loud.", ""][n % 4] for n in ids
        ]
        table = pa.table({"id": ids, "text": texts})
        pq.write_table(table, f"{path}/{index}.parquet", filesystem=system)


def shell(commands):
    # A file, because a command that stays in the background would hold a pipe open.
    with tempfile.TemporaryFile("w+") as output:
        subprocess.run(["bash", "-ec", commands], stdout=output, check=True, timeout=300)
        output.seek(0)
        # A script's own Ray threads interrupt its output too.
        print("".join(line for line in output if "(raylet)" not in line), end="")


def _configure_ray(folder):
    from harness import ray_environment

    os.environ.update(SETTINGS | ray_environment(folder))
    os.environ.pop("RAY_ADDRESS", None)


def _end_processes(mark):
    """End what a page started, including the orphans of the processes that it killed."""
    import psutil
    from harness import kill_tree

    if "ray" in sys.modules:
        sys.modules["ray"].shutdown()
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if process.pid != os.getpid() and process.environ().get("ROWMARK_PAGE") == mark:
                kill_tree(process.pid)


class Builder(doctest.DocTestBuilder):
    """Runs the pages named in $PAGE, or every page that needs no torch."""

    def write_documents(self, docnames):
        pages = [
            name.removeprefix("doc/").removesuffix(".md")
            for name in os.environ.get("PAGE", "").split()
        ]
        if unknown := set(pages) - self.env.found_docs:
            raise SystemExit(
                f"No page {unknown.pop()}. Pages: {' '.join(sorted(self.env.found_docs))}"
            )
        if not pages:
            print(f"{TORCH_PAGE} needs torch, and runs under `make doctest-torch`.")
        for page in pages or sorted(self.env.found_docs - {TORCH_PAGE}):
            self._run_page(page)

    def _run_page(self, page):
        from harness import S3Server

        global _root
        start, environment = os.getcwd(), dict(os.environ)
        with tempfile.TemporaryDirectory(prefix="rm", ignore_cleanup_errors=True) as _root:
            # Each page gets its own Ray folder, where `ray start` leaves a cluster's address.
            _configure_ray(_root)
            mark = os.environ["ROWMARK_PAGE"] = uuid.uuid4().hex
            try:
                if "s3://my-bucket" in self.env.doc2path(page).read_text():
                    os.environ.update(S3Server(Path(_root, "s3")).environment)
                super().write_documents({page})
            finally:
                os.chdir(start)
                _end_processes(mark)
                os.environ.clear()
                os.environ.update(environment)

    def init(self):
        super().init()
        # Reading the API page imports Ray, which reads its settings once, before any page runs.
        _configure_ray(tempfile.gettempdir())
        capture = doctest.doctest._SpoofOut
        write = capture.write

        def write_from_examples_only(output, text):
            """Ray's threads print "(raylet) A worker died" at any later moment."""
            if threading.current_thread() is threading.main_thread():
                return write(output, text)
            return len(text)

        capture.write = write_from_examples_only


def setup(app):
    app.add_builder(Builder, override=True)
