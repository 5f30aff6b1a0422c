import json
import subprocess
import sys
from pathlib import Path

import jobs
import pytest

import rowmark
from rowmark._cli import main


@pytest.fixture(autouse=True)
def _interrupted_job(no_ray, _in_empty_folder, capsys):
    def flaky(batch):
        if 3 in batch["n"]:
            raise ValueError("\x1b[2Jgone")
        if 50 in batch["n"]:
            raise KeyboardInterrupt
        return batch

    with pytest.raises(KeyboardInterrupt):
        rowmark.run(
            jobs.write_input(),
            flaky,
            "out",
            batch_size=5,
            config=jobs.config(max_failed_rows=1, commit_interval_s=0),
        )


def test_status_as_json(capsys):
    assert main(["status", "out", "--json"]) == 0
    status = json.loads(capsys.readouterr().out)
    counts = {"rows_finished": 49, "rows_failed": 1, "rows_remaining": 50, "runs": 1}
    assert counts.items() <= status.items()
    assert status["rows_per_second"] > 0
    assert status["last_commit"].endswith("+00:00")


def test_a_silent_job_is_not_called_dead(capsys):
    max(Path("out/_rowmark/log").iterdir()).unlink()  # A kill leaves no stop entry.
    main(["status", "out"])
    assert "unfinished, no commit since 20" in capsys.readouterr().out


def test_verify_fails_until_a_repair(capsys):
    assert main(["verify", "out"]) == 0
    (part := min(Path("out").glob("*.parquet"))).unlink()
    assert main(["verify", "out"]) == 1
    assert part.name in capsys.readouterr().out
    assert (main(["repair", "out"]), main(["verify", "out"])) == (0, 0)


def test_failed_spells_out_control_characters(capsys):
    main(["failed", "out"])
    assert capsys.readouterr().out.endswith("0.parquet': ValueError: \\x1b[2Jgone\n")
    main(["failed", "out", "--json"])
    assert json.loads(capsys.readouterr().out)["position"] == 3


@pytest.mark.parametrize("command", ["status", "verify", "repair", "failed"])
def test_a_command_imports_no_ray_and_writes_nothing(command, capsys):
    before = jobs.snapshot(".")
    script = f"import sys, rowmark._cli as c; c.main(['{command}', 'out'])\n"
    script += "sys.exit('ray' in sys.modules)"
    subprocess.run([sys.executable, "-c", script], check=True)
    assert main([command, "typo"]) == 2
    assert "Found no checkpoint" in capsys.readouterr().err
    assert jobs.snapshot(".") == before
    assert not Path("typo").exists()


def test_a_reader_that_leaves_early_causes_no_traceback():
    process = subprocess.Popen(["rowmark", "failed", "out"], stdout=-1, stderr=-1)
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_an_exceptions_terminal_codes_stay_text():
    def clear_the_screen(batch):
        raise ValueError("\x1b[2Jgone")

    with pytest.raises(rowmark.FailedRowsError, match=r"ValueError: \\x1b\[2Jgone"):
        rowmark.run("in", clear_the_screen, "other")
