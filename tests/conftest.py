import gc
import json
import os
import shutil
import subprocess
import tempfile
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import absl.logging
import jax
import pytest
from filelock import FileLock
from hypothesis import settings

from ops.llm.labels.labelling import Labelling
from pipeline import load_experiment, materialize
from pipeline.cli import main
from resources.jax_runtime import prepare_jax
from resources.runtime.memory import drop_compiled_code_if_many_maps
from resources.store.checkpoints import Checkpoints
from tests import needs
from tests.helpers import TOY, run_json
from tests.ran_once import LONG
from tests.services import OwnRedis, Services

settings.register_profile("seeded", derandomize=True, max_examples=60, deadline=None, database=None)
settings.load_profile("seeded")

# When Dagster reconfigures logging, absl closes its stream unless that is sys.stderr. Here it is pytest's capture.
absl.logging.get_absl_handler().python_handler.close = lambda: None

# A developer's own home or tracking server must never be written to.
for variable in ("CRAFTLINE_HOME", "CRAFTLINE_EXPERIMENT", "DAGSTER_HOME", "MLFLOW_TRACKING_URI", "CRAFTLINE_TOKEN"):
    os.environ.pop(variable, None)
os.environ.pop("CRAFTLINE_REDIS_PASSWORD", None)
os.environ["LOKY_MAX_CPU_COUNT"] = "1"  # so steps are built in this process, unless a test asks for workers

# The tests expect a CPU's rounding, so they stay off any GPU. `make test-gpu` checks that.
os.environ.update(CUDA_VISIBLE_DEVICES="", JAX_PLATFORMS="cpu")
jax.config.update("jax_platforms", "cpu")

prepare_jax()  # before a test module imports Craftax, which would start XLA without Craftline's flags
pytest_plugins = ["tests.sharing"]

# Each of these builds a whole study, so a test that uses one is slow, however quick its own part is.
SLOW_FIXTURES = {"smoke_run", "main_study", "further_studies", "riddle"}


def pytest_addoption(parser):
    parser.addoption("--compile-nothing", action="store_true", help="Skip each test once it asks JAX to compile.")


def pytest_configure(config):
    config.addinivalue_line("markers", f"needs(*names): what the machine must have, of {', '.join(needs.NAMES)}")

    def skip_at_first_trace(event, *_, **__):
        if event.startswith("/jax/core/compile/"):
            pytest.skip("it compiles")

    if config.getoption("--compile-nothing"):
        jax.monitoring.register_event_duration_secs_listener(skip_at_first_trace)


def group_of(item):
    """With several processes, a file stays in one. So do SLURM's tests, whose jobs would compete."""
    if "services" in item.fixturenames:
        return "services"
    if item.path.stem in ("test_damage", "test_outputs", "test_every_policy", "test_every_report"):
        return "every_asset"  # they share a build of every asset
    return f"{item.path.parent.name}.{item.path.stem}"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    groups = dict(zip(items, map(group_of, items), strict=True))
    for item, group in groups.items():
        needs.mark_from_fixtures(item)
        if SLOW_FIXTURES.intersection(item.fixturenames):
            item.add_marker(pytest.mark.slow)
        item.add_marker(pytest.mark.xdist_group(group))
    slow = Counter(group for item, group in groups.items() if item.get_closest_marker("slow"))
    items.sort(key=lambda item: -slow[groups[item]])  # so that no long group is left to run alone at the end


def pytest_collection_finish():
    gc.freeze()  # or each search for garbage walks all that torch, JAX and Dagster have imported


def pytest_runtest_setup(item):
    if item.get_closest_marker("long") and os.environ.get("LONG") != "1":
        pytest.skip(LONG)
    if item.get_closest_marker("slow") and os.environ.get("CI") != "true" and os.environ.get("ALL") != "1":
        pytest.skip("slow; set ALL=1 to run it")
    needs.check(item)
    if item.get_closest_marker("slow"):
        drop_compiled_code_if_many_maps()


@pytest.fixture(scope="session")
def toy_run(tmp_path_factory):
    """The toy experiment, run through Dagster and MLflow. Don't change its home: use `toy_home`."""
    home = tmp_path_factory.mktemp("toy home")
    return home, materialize(load_experiment(TOY), home)


@pytest.fixture
def toy_home(toy_run, tmp_path):
    return shutil.copytree(toy_run[0], tmp_path / "home")


@pytest.fixture(scope="session")
def smoke_run(tmp_path_factory):
    """The `smoke` preset, run as a user would: the real game and the real model. Test processes share it."""
    base = tmp_path_factory.getbasetemp()
    home = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "smoke"
    with FileLock(home.with_suffix(".lock")):
        result = run_json("run", "smoke", "--home", home)
    return home, {(row["asset"], row["partition"]): row["path"] for row in result["assets"]}


@pytest.fixture
def services(monkeypatch):
    """What `tests/services.sh` started."""
    found = Services(Path(os.environ["CRAFTLINE_TEST_SERVICES"]))
    # A connection that an earlier test left open would let any key in.
    with tempfile.TemporaryDirectory() as connections:
        monkeypatch.setenv("DAGSTER_SLURM_SSH_CONTROL_DIR", connections)
        yield found
        for connection in filter(Path.is_socket, Path(connections).iterdir()):
            subprocess.run(["ssh", "-S", connection, "-O", "exit", "127.0.0.1"], capture_output=True)


@pytest.fixture
def own_redis(tmp_path):
    """A server that a test may kill."""
    with OwnRedis(tmp_path) as server:
        yield server


class Reply(NamedTuple):
    status: int
    out: str
    err: str

    @property
    def json(self):
        return json.loads(self.out)


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """The command line, in this process and in an empty folder."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        capsys.readouterr()
        return Reply(main([str(argument) for argument in arguments]), *capsys.readouterr())

    return run


@pytest.fixture
def interrupt(monkeypatch):
    """`interrupt(name, n)` presses Ctrl-C just after the nth save of a checkpoint whose name starts so."""
    save = Checkpoints.save

    def arm(prefix, times):
        def save_then_stop(self, name, arrays, **notes):
            nonlocal times
            save(self, name, arrays, **notes)
            times -= name.startswith(prefix)
            if times == 0:
                monkeypatch.setattr(Checkpoints, "save", save)
                raise KeyboardInterrupt

        monkeypatch.setattr(Checkpoints, "save", save_then_stop)

    return arm


@pytest.fixture
def labelled(monkeypatch):
    """Every prompt that reaches a back end to be labelled, other than as a canary."""
    return spy_on_labelling(monkeypatch, "_compute_labels")


@pytest.fixture
def generated(monkeypatch):
    return spy_on_labelling(monkeypatch, "_compute_generations")


def spy_on_labelling(monkeypatch, method):
    sent = []
    compute = getattr(Labelling, method)
    ask_alone = Labelling._ask_alone

    def recorded(self, prompts):
        sent.extend(prompts)
        return compute(self, prompts)

    def unrecorded(*arguments):
        count_before = len(sent)
        label = ask_alone(*arguments)
        del sent[count_before:]
        return label

    monkeypatch.setattr(Labelling, method, recorded)
    monkeypatch.setattr(Labelling, "_ask_alone", unrecorded)
    return sent
