import json

import pytest

from assets.planner.plan import make_plan
from pipeline import load_experiment
from pipeline.executors.executor import PendingSteps, step_id_of
from resources.errors import CraftlineError
from resources.home.layout import Home
from resources.models.revisions import ModelResolver
from tests.helpers import TOY

EVERY_KIND = ["labeller.generate_tokens=2", "labeller.layers=[2,3]", "awr.arms=[baseline,real,zero,shuffled,bc]"]


def steps_of(home, source, *overrides):
    return make_plan(load_experiment(source, overrides), ModelResolver(home.models, online=True)).steps.values()


@pytest.mark.parametrize(("source", "overrides"), [(TOY, EVERY_KIND), ("demo", []), ("demo-vlm", [])])
def test_a_pending_step_gives_back_the_very_step(tmp_path, source, overrides):
    home = Home(tmp_path)
    pending = PendingSteps(home)
    for step in steps_of(home, source, *overrides):
        pending.add(step, "run")
        assert pending.read(step_id_of(step)) == (step, "run", None)


@pytest.mark.parametrize("message", ["../../models", "prompts/../x", f"os/{'a' * 24}", "__import__('os')", ""])
def test_a_message_that_is_no_step_id_is_refused(tmp_path, message):
    with pytest.raises(CraftlineError, match="is not the id of a step"):
        PendingSteps(Home(tmp_path)).read(message)


def test_a_pending_step_that_does_not_hash_to_its_id_is_refused(tmp_path):
    home = Home(tmp_path)
    pending = PendingSteps(home)
    step, *_ = steps_of(home, TOY)
    pending.add(step, None)
    path = home.pending_steps / f"{step_id_of(step)}.json"
    content = json.loads(path.read_text())
    del content["backfill_id"]
    path.write_text(json.dumps(content))
    assert pending.read(step_id_of(step)).step == step
    assert list(content) == ["slot", "recipe", "inputs", "locations", "peers", "dagster_run_id"]  # as homes hold them
    content["recipe"]["seed"] += 1
    path.write_text(json.dumps(content))
    with pytest.raises(CraftlineError, match="damaged, or from another version"):
        pending.read(step_id_of(step))
