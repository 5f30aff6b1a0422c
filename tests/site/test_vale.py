"""Sentences that each rule must flag, and sentences that it must pass."""

import json
import subprocess
from pathlib import Path

import pytest
from processes import PROGRAMS, ROOT

FLAGGED = {
    "Passive": [
        "The task is retried.",
        "The task is automatically retried.",
        "The task isn't retried.",
        "The task is not always retried.",
        "The worker gets killed.",
        "The object is rebuilt.",
        "The rows were written twice.",
        "The output can be read.",
        "It's lost for good.",
        "The part has been\nforgotten.",
    ],
    "Future": ["Ray will retry.", "Ray won't retry.", "You'll see it.", "It is going to fail."],
    "Rows": [
        "Each record has an ID.",
        "It skips finished records quickly.",
        "Records arrive in batches.",
        "It reads 400 records from disk.",
        "The job drops records.",
        "Give the record a name.",
        "The job processes records that fail.",
    ],
    "SuchAs": ["Use a store like S3.", "Some errors, like timeouts, pass."],
}
PASSED = [
    "Ray retries the task.",
    "That is indeed a risk.",
    "The queue is unbounded.",
    "The limit is speed.",
    "The array is read-only.",
    "The part is missing.",
    "Ray has retried it.",
    "Kill workers at will.",
    "Ray Data records progress.",
    "The log records each commit.",
    "Workers record the error.",
    "Choose what to record.",
    "Add a DNS record for the head.",
    "Check the CNAME records.",
    "It looks like a death.",
    "Use a store such as S3.",
    "A date-like string stays a string.",
]


def alerts(text, name="page.md"):
    Path(name).write_text(text + "\n")
    command = [PROGRAMS / "vale", f"--config={ROOT / '.vale.ini'}", "--output=JSON", name]
    result = subprocess.run(command, capture_output=True, text=True)
    found = {alert["Check"] for alert in json.loads(result.stdout).get(name, [])}
    assert result.returncode == bool(found)
    return found


@pytest.mark.parametrize(("rule", "sentence"), [(r, s) for r in FLAGGED for s in FLAGGED[r]])
def test_vale_flags(rule, sentence):
    assert alerts(sentence) == {f"Rowmark.{rule}"}


@pytest.mark.parametrize("sentence", PASSED)
def test_vale_passes(sentence):
    assert alerts(sentence) == set()


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("page.md", ":::{note}\nThe task is retried.\n:::"),
        ("page.md", "| a |\n|---|\n| The task is retried. |"),
        ("code.py", 'def run():\n    """The task is retried."""'),
        ("code.py", '"""The task is retried."""'),
    ],
)
def test_vale_reads_admonitions_tables_and_docstrings(name, text):
    assert alerts(text, name) == {"Rowmark.Passive"}
