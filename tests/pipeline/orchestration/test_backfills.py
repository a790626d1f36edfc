from functools import partial

import dagster as dg
import pytest

from assets.games import GameCheck
from assets.planner.run_state import plan_run
from assets.preflight import Preflight
from pipeline import load_experiment
from pipeline.definitions import build_definitions
from pipeline.orchestration import backfills, dagster_internals
from pipeline.orchestration.backfills import KeptVariant
from resources.errors import BadInput
from resources.home.layout import Home
from tests.helpers import BUTTONS, TOY


def plan_anew(source, home, overrides, name):
    experiment = load_experiment(source, overrides)
    return KeptVariant.of(experiment, plan_run(experiment, home), home)


@pytest.mark.parametrize("source", [TOY, BUTTONS, "skills-written", "preferences-smoke"])
def test_a_kept_plan_comes_back_as_it_was(tmp_path, source):
    home = Home(tmp_path)
    experiment = load_experiment(source)
    planned = plan_run(experiment, home)
    kept = KeptVariant.model_validate_json(KeptVariant.of(experiment, planned, home).model_dump_json())

    plan = kept.planned(home).plan
    assert plan == planned.plan
    assert plan.artifacts == planned.plan.artifacts
    assert (kept.shown, plan.experiment.source.name) == (experiment, experiment.source.name)


def test_only_a_run_that_the_user_reexecutes_brings_an_edit_into_a_backfill(tmp_path, monkeypatch):
    monkeypatch.setattr(dagster_internals, "assets_of_backfill", lambda *_: [dg.AssetKey(["toy", "report"])])
    home = Home(tmp_path)

    def beta_of_run(beta_in_file, parent=None, **tags):
        run = dg.DagsterRun("job", root_run_id=parent, parent_run_id=parent, tags={"dagster/backfill": "abc", **tags})
        plan = partial(plan_anew, TOY, home, {"awr.beta": beta_in_file})
        return backfills.variants_for(run, instance, home, plan)["toy"].planned(home).plan.experiment.awr.beta

    with dg.DagsterInstance.ephemeral() as instance:
        assert beta_of_run(1) == 1
        assert beta_of_run(2) == 1
        assert beta_of_run(3, parent="failed", **{"dagster/retry_number": "1"}) == 1
        assert beta_of_run(4, parent="failed") == 4
        assert beta_of_run(5) == 4


def test_a_backfill_tries_each_variant_once_unless_it_is_given_a_new_plan(toy_home, monkeypatch):
    key = dg.AssetKey(["toy", "hidden_states"])
    shards = [(key, shard) for shard in "01"]
    monkeypatch.setattr(dagster_internals, "is_backfill_going", lambda *_: True)
    monkeypatch.setattr(dagster_internals, "assets_of_backfill", lambda *_: [key])
    monkeypatch.setattr(dagster_internals, "partitions_of_backfill", lambda *_: shards)
    trials = []
    monkeypatch.setattr(GameCheck, "__call__", lambda _: trials.append("game"))
    monkeypatch.setattr(Preflight, "__call__", lambda _: trials.append("preflight"))
    definitions = build_definitions(str(TOY), Home.at(toy_home), ["labeller.width=5"])
    job = definitions.resolve_implicit_job_def_def_for_assets([key])
    tags = {"dagster/backfill": "abc"}

    def refuse(_):
        raise BadInput("There is no such model.")

    def trials_of_run(shard):
        trials.clear()
        job.execute_in_process(instance=instance, partition_key=shard, asset_selection=[key], tags=tags)
        return trials

    with dg.DagsterInstance.ephemeral() as instance:
        of_another_variant = {dg.AssetKey(["other", "hidden_states"])}
        tried = {**tags, "craftline/tried": "true"}
        instance.add_run(dg.DagsterRun("job", tags=tried, asset_selection=of_another_variant))
        with monkeypatch.context() as patch:
            patch.setattr(Preflight, "__call__", refuse)
            with pytest.raises(dg.Failure, match="no such model"):
                trials_of_run("0")
        assert trials_of_run("0") == ["game", "preflight"]
        assert trials_of_run("1") == []

        instance.add_run(dg.DagsterRun("job", tags=tags, root_run_id="failed", parent_run_id="failed"))
        assert trials_of_run("1") == ["game"]  # nothing is left to build, so there is no preflight
