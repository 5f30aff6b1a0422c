"""Every YAML file and snippet goes through its tool's parser or schema."""

import subprocess

import jsonschema
import kubernetes_validate
import pytest
import yaml
from harness import PROGRAMS, ROOT
from pages import yaml_blocks

DSTACK, KUBERAY = yaml_blocks("type: "), yaml_blocks("kind: RayJob")
PARSE = """import sys, yaml
from dstack._internal.core.models.configurations import parse_run_configuration
parse_run_configuration(yaml.safe_load(sys.stdin))"""


def dstack_accepts(text):
    command = [ROOT / ".venv/dstack/bin/python", "-c", PARSE]
    return subprocess.run(command, input=text, text=True).returncode == 0


def check_rayjob(text):
    job = yaml.safe_load(text)
    jsonschema.validate(job, yaml.safe_load((ROOT / "tests/site/rayjob.schema.yaml").read_text()))
    cluster = job["spec"]["rayClusterSpec"]
    for group in [cluster["headGroupSpec"], *cluster["workerGroupSpecs"]]:
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "ray"}, **group["template"]}
        kubernetes_validate.validate(pod, "1.37", strict=True)


def test_every_snippet_has_a_validator():
    assert sorted(DSTACK + KUBERAY) == sorted(yaml_blocks(""))


@pytest.mark.parametrize("text", DSTACK, ids=lambda text: yaml.safe_load(text)["name"])
def test_dstack_parses_the_snippet(text):
    assert dstack_accepts(text)


def test_dstack_rejects_a_mistake():
    assert not dstack_accepts(DSTACK[0].replace("no-capacity", "no-room"))


@pytest.mark.parametrize("text", KUBERAY, ids=["RayJob"])
def test_the_rayjob_fits_its_schemas_and_a_mistake_does_not(text):
    check_rayjob(text)
    with pytest.raises(kubernetes_validate.ValidationError):
        check_rayjob(text.replace("limits:", "limit:"))
    for right, wrong in [("backoffLimit", "backOffLimit"), ('num-cpus: "0"', "num-cpus: 0")]:
        with pytest.raises(jsonschema.ValidationError):
            check_rayjob(text.replace(right, wrong))


def test_the_hosting_files_are_valid():
    subprocess.run([PROGRAMS / "actionlint", ROOT / ".github/workflows/site.yml"], check=True)
    schema = ["--builtin-schema", "vendor.readthedocs"]
    subprocess.run(["check-jsonschema", *schema, ROOT / ".readthedocs.yaml"], check=True)
