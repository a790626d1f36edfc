import json

import pytest

from assets.planner.plan import make_plan
from pipeline import load_experiment
from pipeline.executors.executor import PendingSteps, ticket_of
from resources.errors import CraftlineError
from resources.home.layout import Home
from resources.models.revisions import ModelResolver
from tests.helpers import TOY

EVERY_KIND = ["labeller.generate_tokens=2", "labeller.layers=[2,3]", "awr.arms=[baseline,real,zero,shuffled,bc]"]


def steps_of(home, source, *overrides):
    return make_plan(load_experiment(source, overrides), ModelResolver(home.models, online=True)).steps.values()


@pytest.mark.parametrize(("source", "overrides"), [(TOY, EVERY_KIND), ("demo", []), ("demo-vlm", [])])
def test_a_pending_step_gives_back_the_very_step(tmp_path, source, overrides):
    pending = PendingSteps(home := Home(tmp_path))
    for step in steps_of(home, source, *overrides):
        pending.add(step, "run")
        assert pending.read(ticket_of(step)) == (step, "run")


@pytest.mark.parametrize("ticket", ["../../models", "prompts/../x", f"os/{'a' * 24}", "__import__('os')", ""])
def test_a_message_that_is_no_ticket_is_refused(tmp_path, ticket):
    with pytest.raises(CraftlineError, match="is not a ticket"):
        PendingSteps(Home(tmp_path)).read(ticket)


def test_a_pending_step_that_does_not_hash_to_its_ticket_is_refused(tmp_path):
    pending, [step, *_] = PendingSteps(home := Home(tmp_path)), steps_of(home, TOY)
    pending.add(step, None)
    order = json.loads((path := home.pending_steps / f"{ticket_of(step)}.json").read_text())
    order["recipe"]["seed"] += 1
    path.write_text(json.dumps(order))
    with pytest.raises(CraftlineError, match="damaged, or from another version"):
        pending.read(ticket_of(step))
