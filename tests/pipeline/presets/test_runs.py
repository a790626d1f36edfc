"""Every preset runs to its report: here with little work and tiny models, or else whole in `make reproduce`."""

import re
import zlib

import pytest

from benchmarks import reproduce
from benchmarks.presets.little_work import LITTLE_WORK, small_overrides
from ops.settings import flatten
from pipeline import load_experiment, materialize
from pipeline.commands.run import results_table
from pipeline.experiments import PRESETS
from tests.chat import chat_endpoint

# The benchmark that runs each of these whole. `presets` runs those whose names end in `-smoke`.
RUN_WHOLE_BY = {
    "smoke": "smoke",
    "demo": "demo",
    "demo-vlm": "vlm",
    "forage": "forage",
    "instructions": "instructions",
    "scenes": "scenes",
    "steering": "steering",
    "skills-demo": "controls",
    "skills-classic": "skills",
    "skills-written": "writer",
    "clip-demo": "robustness",
    "preferences-demo": "pendulum",
    "preferences-cartpole": "cartpole",
    "preferences-judged": "judge",
}
NEEDS = {"clip-procgen": pytest.mark.needs("qt")}
SHAPE_OF_A_STUDY = re.compile(r"env\.name|width|depth|memory|encoder|bonus|template|\.layer|arms|methods|dtype|resets")


def test_no_preset_is_left_out():
    smoke_presets = {name for name in PRESETS if name.endswith("-smoke")}
    assert set(PRESETS) == {*LITTLE_WORK, *RUN_WHOLE_BY, *smoke_presets}
    assert {*RUN_WHOLE_BY.values(), "presets"} <= set(reproduce.BENCHMARKS)


@pytest.mark.parametrize("preset", LITTLE_WORK)
def test_little_work_keeps_the_game_the_networks_the_templates_and_the_arms(preset):
    real = flatten(load_experiment(preset).model_dump())
    small = flatten(load_experiment(preset, LITTLE_WORK[preset]).model_dump())
    changed = [key for key in real if real[key] != small[key]]
    assert changed
    assert [key for key in changed if SHAPE_OF_A_STUDY.search(key)] == []


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """The presets share a home and their models, so that a step that they have in common is built once."""
    return tmp_path_factory.mktemp("presets")


def predict(request):
    steps = zlib.crc32(str(request["messages"]).encode()) % 7
    return f"Prediction: The player will walk {steps} steps."


@pytest.mark.slow
@pytest.mark.long
@pytest.mark.parametrize("preset", [pytest.param(name, marks=NEEDS.get(name, ())) for name in LITTLE_WORK])
def test_a_preset_runs_to_its_report(preset, folder):
    if "Qwen3-VL" in load_experiment(preset).labeller.model:
        pytest.importorskip("torchvision", reason="Qwen3-VL's processor needs the `vision` extra")

    with chat_endpoint(predict) as endpoint:
        overrides = small_overrides(preset, folder / "models") | {"execution.writer_url": endpoint.url}
        experiment = load_experiment(preset, overrides)
        result = materialize(experiment, folder / "home")

    assert {state.state for state in result.assets} <= {"built", "reused"}
    assert (result.report / "index.html").stat().st_size > 0
    compared = {
        "main": experiment.awr.arms,
        "clip": experiment.clip.arms,
        "preferences": experiment.preferences.methods,
        "skills": ["collect_wood"],
    }
    table = results_table(result.summary)
    assert [name for name in compared[experiment.study] if name not in table] == []
