"""Checkpoints of format 1 open in every release. Never regenerate the fixture.

It holds an input of 200 rows, and four jobs that a crash cut short. Each has one failed row, and
one part that reached the log but not the output.
"""

import re
import shutil
from pathlib import Path

import jobs
import pytest

import rowmark

JOBS = {"positions": None, "integers": "n", "strings": "name", "composite": ["group", "member"]}


@pytest.mark.parametrize("output", JOBS)
def test_format_1_resumes(no_ray, output):
    shutil.unpack_archive(Path(__file__).parent / "fixtures/format-1.tar.gz", filter="data")
    status = rowmark.status(output)
    assert (status.rows_finished, status.rows_failed, status.rows_remaining) == (65, 1, 134)
    assert rowmark.verify(output) == []
    assert rowmark.failed_rows(output)["error"].to_pylist() == ["ValueError: a bad row"]

    def resume(token=None):
        config = jobs.config(id_column=JOBS[output], version="v1", resume_from=token)
        return rowmark.run("in", jobs.mixed, output, config=config)

    token = None
    if output == "positions":
        with pytest.raises(rowmark.JobChangedError, match="seems to have moved") as refusal:
            resume()
        token = re.search(r"resume_from='(\w+)'", str(refusal.value))[1]
    assert resume(token).rows_skipped == 65
    assert jobs.visible(output) == jobs.expected(jobs.mixed, 200)
