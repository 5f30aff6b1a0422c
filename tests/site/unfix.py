"""Take the fix out of every tip, in a copy of the site, and expect each tip's doctest to fail."""

import os
import re
import shutil
import subprocess
import sys

from harness import ROOT

# The file, the doctest group, the fix, and what takes its place.
FIXES = [
    ("tasks", "retries", "@ray.remote  # The same as", "@ray.remote(max_retries=0)  #"),
    ("tasks", "exceptions", ", retry_exceptions=[ConnectionError])", ")"),
    ("tasks", "recover", "if len(numbers) == 1:", "if True:"),
    ("tasks", "idempotent", 'f"{order}.charge"', 'f"{os.getpid()}.charge"'),
    ("actors", "restart", "Model.options(max_restarts=3, max_task_retries=-1)", "Model"),
    ("actors", "state", "int(path.read_text()) if path.exists() else 0", "0"),
    ("actors", "calls", 'key="payment-17"', ""),
    (
        "actors",
        "unavailable",
        'process_of(servers[0], "second")\nexcept ray.exceptions.ActorDiedError',
        'ray.get(servers[0].answer.remote("second"))\nexcept ray.exceptions.RayActorError',
    ),
    ("actors", "detached", ', lifetime="detached"', ""),
    (
        "objects",
        "owner",
        "return os.getpid(), bytes(1_000_000)\n\npid, table = load.remote()\nkill(ray.get(pid))",
        "return os.getpid(), ray.put(bytes(1_000_000))\n\n"
        "pid, table = ray.get(load.remote())\nkill(pid)",
    ),
    (
        "objects",
        "lineage",
        "result = features.remote()",
        "result = features.options(max_retries=0).remote()",
    ),
    ("placement", "affinity", "soft=True", "soft=False"),
    ("placement", "node", "max_retries=10", "max_retries=0"),
    ("placement", "head", '("on-storage", True)', '("on-storage", False)'),
    ("liveness", "timeout", '        return "unknown"', '        return "dead"'),
    (
        "liveness",
        "pool",
        "                except ray.exceptions.ActorDiedError:",
        "                except ray.exceptions.RayError:",
    ),
    ("policies", "retry", '"on_events": {"no-capacity", "interruption"}', '"on_events": set()'),
    ("policies", "idle", "window_s=4", "window_s=0"),
    ("../examples/train.py", "ddp", '    optimizer.load_state_dict(state["optimizer"])\n', ""),
]


def first_failures(report):
    """Map each group to the last line of its first failed example. Set-up code doesn't count."""
    found = {}
    for failure in report.split("*" * 70):
        if match := re.match(r'\nFile ".*", line \d+, in (\S+)\n', failure):
            found.setdefault(match[1], failure.strip().splitlines()[-1].strip())
    return found


def main(folder):
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(ROOT / "doc", folder / "doc")
    for name, _, fix, instead in FIXES:
        path = folder / "doc/tips" / (name if name.endswith(".py") else f"{name}.md")
        assert path.read_text().count(fix) == 1, f"{name} no longer holds {fix!r} once"
        path.write_text(path.read_text().replace(fix, instead))
    tips = sorted((ROOT / "doc/tips").glob("*.md"))
    groups = {g for tip in tips for g in re.findall(r"\{testcode\} (\S+)", tip.read_text())}
    assert groups == {group for _, group, _, _ in FIXES}, "each tip needs an entry in FIXES"

    command = [sys.executable, "-m", "sphinx", "-c", ROOT, "-b", "doctest", folder / "doc", folder]
    pages = {"PAGE": " ".join(f"tips/{tip.stem}" for tip in tips)}
    with open(folder / "sphinx.log", "w") as log:
        subprocess.run(command, env=os.environ | pages, stdout=log, stderr=log)
    failures = first_failures((folder / "output.txt").read_text())
    for _, group, _, _ in FIXES:
        print(f"{group:12} {failures.get(group, 'PASSES WITHOUT ITS FIX, OR NEVER RAN'):.100}")
    print(f"{len(failures)} of {len(groups)} tips fail without their fix. Logs: {folder}")
    return groups != failures.keys()


if __name__ == "__main__":
    sys.exit(main(ROOT / "_build/unfixed"))
