"""Install rowmark as a user does, outside the checkout, and follow the quickstart."""

import os
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
from harness import ROOT
from pages import fences

pytestmark = pytest.mark.timeout(900)


def wheel():
    subprocess.run(["uv", "build", "--quiet", "--wheel", "--out-dir", "dist", ROOT], check=True)
    return str(next(Path("dist").glob("*.whl")))


@pytest.mark.parametrize("requirement", [wheel, lambda: f"git+file://{ROOT}"], ids=["wheel", "git"])
def test_the_quickstart_runs_on_a_base_install(requirement):
    subprocess.run([sys.executable, "-m", "venv", "env"], check=True)
    subprocess.run(["env/bin/pip", "install", "--quiet", requirement()], check=True)
    [packages] = Path("env").glob("lib/*/site-packages")
    assert (packages / "rowmark/py.typed").exists()
    for extra in ["sphinx", "onnxruntime", "torch", "daft", "pytest"]:
        assert not (packages / extra).exists()

    blocks = fences((ROOT / "doc/quickstart.md").read_text())
    Path("job.py").write_text(blocks[0].text)
    Path("read.py").write_text(next(b.text for b in blocks if b.kind == "{testcode}"))
    commands = "".join(block.text for block in blocks if block.kind == "{shell}") + "python read.py"
    output = subprocess.check_output(
        [*shlex.split(os.environ.get("ISOLATE", "")), "bash", "-ec", commands],
        env=os.environ
        | {"PATH": f"{Path('env/bin').resolve()}:{os.environ['PATH']}", "PYTHONPATH": ""},
        text=True,
    )
    assert "unfinished, no commit since" in output
    assert "skipped some rows: True" in output
    assert "1000 rows, 1000 IDs" in output
