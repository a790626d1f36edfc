import inspect
import re
import subprocess
import sys
import tomllib

import dagster as dg
import pytest
from dagster._annotations import is_public

from pipeline import CraftlineError
from pipeline.orchestration import dagster_internals
from pipeline.orchestration.dagster_internals import SUPPORTED_VERSIONS, USED_BY_RUNS, USED_BY_THE_WEB_SERVER, require
from tests.helpers import ROOT, TOY

INTERNALS_FILE = ROOT / "pipeline" / "orchestration" / "dagster_internals.py"


def other_source_files():
    files = [path for package in ("pipeline", "assets", "ops", "resources") for path in (ROOT / package).rglob("*.py")]
    return {path.relative_to(ROOT): path.read_text() for path in files if path != INTERNALS_FILE}


def test_the_installed_dagster_has_all_that_is_reached():
    require([*USED_BY_RUNS, *USED_BY_THE_WEB_SERVER])


def test_a_missing_attribute_is_named_with_the_installed_and_the_supported_versions(monkeypatch):
    monkeypatch.delattr("dagster._daemon.controller.DEFAULT_DAEMON_INTERVAL_SECONDS")
    with pytest.raises(CraftlineError) as caught:
        require(dagster_internals.USED_BY_THE_DAEMON)
    assert caught.value.message.startswith(
        f"Dagster {dg.__version__} has no dagster._daemon.controller.DEFAULT_DAEMON_INTERVAL_SECONDS"
    )
    assert f"supports Dagster {SUPPORTED_VERSIONS}" in caught.value.message


def test_a_missing_module_is_named_too():
    with pytest.raises(CraftlineError, match=r"has no dagster\._core\.gone\.Thing"):
        require(["dagster._core.gone:Thing"])


@pytest.mark.slow
def test_a_run_with_another_dagster_is_refused_before_any_work(tmp_path):
    script = (
        "import sys, dagster; del dagster.OpExecutionContext.op_handle; "
        "from pipeline.cli import main; sys.exit(main(sys.argv[1:]))"
    )
    command = [sys.executable, "-c", script, "run", TOY, "--home", tmp_path]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert done.returncode == 1
    assert f"error: Dagster {dg.__version__} has no dagster.OpExecutionContext.op_handle" in done.stderr
    assert "Traceback" not in done.stderr
    assert not list(tmp_path.glob("store/*/*"))


def test_the_supported_versions_are_those_that_are_pinned():
    dependencies = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    assert {f"dagster{SUPPORTED_VERSIONS}", f"dagster-webserver{SUPPORTED_VERSIONS}"} <= set(dependencies)


def test_every_internal_module_that_is_imported_is_checked():
    imported = set(re.findall(r"(?:from|import) (dagster(?:\._|_webserver)[\w.]+)", INTERNALS_FILE.read_text()))
    checked = {reference.partition(":")[0] for reference in (*USED_BY_RUNS, *USED_BY_THE_WEB_SERVER)}
    assert imported - checked == {"dagster._daemon"}  # whose `controller` is checked


def test_no_other_module_names_a_private_module_of_dagster():
    private = re.compile(
        r"\b(?:dagster|dg)\._(?!_version__)|from dagster import _|dagster_(?:webserver|graphql|shared)"
    )
    assert [path for path, text in other_source_files().items() if private.search(text)] == []


def test_other_modules_call_only_the_instances_public_methods():
    called = {
        name
        for text in other_source_files().values()
        if "import dagster" in text
        for name in re.findall(r"(?:\b_?instance|DagsterInstance)\.(\w+)\(", text)
    }
    assert "get_run_records" in called
    assert [name for name in called if not is_public(inspect.getattr_static(dg.DagsterInstance, name))] == []
