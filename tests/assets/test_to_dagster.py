import asyncio

import dagster as dg
import pytest
from dagster._core.loader import LoadingContextForTest

from assets.registry import GRAPH
from pipeline import load_experiment, materialize, status
from pipeline.commands.reindex import rebuild_views
from pipeline.definitions import build_definitions
from pipeline.executors.local import InProcessExecutor
from pipeline.orchestration.dagster_instance import open_instance
from resources.home.layout import Home
from resources.store.artifact import Artifact
from resources.store.manifest import step_name
from tests.helpers import TOY, TOYS, build
from tests.reliability.every_asset import SKILL


@pytest.fixture
def launch(toy_home):
    """Materialises an asset or several, or runs the job, as the UI does."""
    definitions = build_definitions(str(TOY), Home.at(toy_home))

    def launch(asset=None, partition=None, overrides=(), **config):
        names = [asset] if isinstance(asset, str) else asset or []
        keys = [dg.AssetKey(["toy", name]) for name in names]
        job = definitions.resolve_implicit_job_def_def_for_assets(keys) if keys else definitions.get_job_def("run_toy")
        with open_instance(Home.at(toy_home)) as instance:
            return job.execute_in_process(
                run_config={"resources": {"experiment": {"config": {"overrides": list(overrides), **config}}}},
                instance=instance,
                partition_key=partition,
                asset_selection=keys or None,
                raise_on_error=False,
            )

    return launch


def failure_of(result):
    return " ".join(event.event_specific_data.error.to_string() for event in result.get_step_failure_events())


def materialised_by(result):
    return [step_name(event.asset_key.path[1], event.partition) for event in result.get_asset_materialization_events()]


def red_in(home):
    """The toy's assets that the UI draws in red, by the rules that it applies to the instance's answers."""
    red = set()
    graph = build_definitions(str(TOY), Home.at(home)).resolve_asset_graph()
    with open_instance(Home.at(home)) as instance:
        for node in graph.asset_nodes:
            if node.partitions_def:
                states = instance.get_status_by_partition(
                    node.key, node.partitions_def.get_partition_keys(), node.partitions_def
                )
                is_red = any(state and state.name == "FAILED" for state in states.values())
            else:
                [record] = instance.get_asset_records([node.key])
                run = instance.get_run_by_id(record.asset_entry.last_run_id)
                is_red = run and run.is_failure and record.asset_entry.last_materialization.run_id != run.run_id
            if is_red:
                red.add(node.key.path[1])
    return red


def checks_in(home, asset):
    """The state that the UI gives each of an asset's checks."""
    states = {}
    with open_instance(Home.at(home)) as instance:
        for check in GRAPH[asset].load_checks():
            record = instance.get_latest_asset_check_evaluation_record(
                dg.AssetCheckKey(dg.AssetKey(["toy", asset]), check.name)
            )
            states[check.name] = asyncio.run(record.resolve_status(LoadingContextForTest(instance))).name
    return states


def test_the_graph_is_as_designed(tmp_path):
    definitions = build_definitions("smoke", Home.at(tmp_path), ["name=my-study.v2"])
    dg.Definitions.validate_loadable(definitions)
    graph = definitions.resolve_asset_graph()
    assert {key.path[0] for key in graph.get_all_asset_keys()} == {"my-study.v2"}
    snapshot = {
        node.key.path[1]: (
            sorted(parent.path[1] for parent in node.parent_keys),
            node.partitions_def.get_num_partitions() if node.partitions_def else None,
            sorted(check.name for check in node.check_keys),
        )
        for node in graph.asset_nodes
    }
    both = ["rows_line_up", "values_are_finite"]
    labels = [f"{source}_{kind}" for source in ("hidden", "lexical", "untrained") for kind in ("states", "stats")]
    assert snapshot == {
        "ppo_policy": ([], None, ["values_are_finite"]),
        "trajectories": (["ppo_policy"], 2, both),
        "returns": (["trajectories"], 2, both),
        "prompts": (["trajectories"], 2, ["rows_line_up"]),
        "hidden_states": (["prompts"], 2, ["labels_differ", "no_label_is_zero", *both]),
        "hidden_stats": (["hidden_states"], None, both),
        "lexical_states": (["prompts"], 2, ["labels_differ", "no_label_is_zero", *both]),
        "lexical_stats": (["lexical_states"], None, both),
        "untrained_states": (["prompts"], 2, ["labels_differ", "no_label_is_zero", *both]),
        "untrained_stats": (["untrained_states"], None, both),
        "awr_policy": (sorted([*labels, "returns", "trajectories"]), 12, ["values_are_finite"]),
        "evaluation": (["awr_policy", "ppo_policy"], 14, both),
        "report": (["awr_policy", "evaluation", "ppo_policy", "probes", "video"], None, []),
        "video": (["ppo_policy"], None, []),
        "probes": (["hidden_states", "returns", "trajectories"], None, []),
    }
    assert all(check.blocking for asset in definitions.assets for check in asset.check_specs)


@pytest.mark.parametrize(
    ("study", "expected"),
    [
        (
            "skills",
            {
                "skill": [],
                "skill_evaluation": ["skill"],
                "skill_control": ["skill"],
                "skill_control_evaluation": ["skill_control"],
                "skills_report": ["evaluation", "skill", "skill_control_evaluation", "skill_evaluation"],
            },
        ),
        (
            "clip",
            {
                "clip_policy": [],
                "clip_evaluation": ["clip_policy"],
                "clip_states": [],
                "clip_latents": ["clip_policy", "clip_states"],
                "clip_report": ["clip_evaluation", "clip_latents", "clip_policy", "clip_states"],
            },
        ),
        (
            "preferences",
            {
                "preference_policy": [],
                "preference_evaluation": ["preference_policy"],
                "preferences_report": ["preference_evaluation", "preference_policy"],
            },
        ),
    ],
)
def test_each_further_study_is_a_group_of_its_own(tmp_path, study, expected):
    definitions = build_definitions(f"{study}-demo", Home.at(tmp_path))
    dg.Definitions.validate_loadable(definitions)
    nodes = [node for node in definitions.resolve_asset_graph().asset_nodes if node.group_name == study]
    assert {node.key.path[1]: sorted(parent.path[1] for parent in node.parent_keys) for node in nodes} == expected


@pytest.mark.slow
def test_a_launchpad_override_can_bring_in_another_study(launch, toy_home):
    overrides = ["study=preferences", "preferences={methods: ppo, seeds: 0, curve_episodes: 1}"]
    assert launch(overrides=overrides).success
    assert status(load_experiment(TOY, overrides), toy_home).summary["study"] == "preferences"


def test_a_command_line_run_is_in_dagsters_history_with_versions_metadata_and_checks(toy_run):
    home, result = toy_run
    with open_instance(Home.at(home)) as instance:
        [run] = instance.get_runs()
        events = [entry.dagster_event for entry in instance.all_logs(run.run_id) if entry.dagster_event]
    made = {(e.asset_key.path[1], e.partition): e.materialization for e in events if e.is_step_materialization}
    checks = [e.event_specific_data for e in events if e.event_type_value == "ASSET_CHECK_EVALUATION"]

    assert run.is_success
    assert {check.target_materialization_data.run_id for check in checks} == {run.run_id}
    assert run.run_id == Artifact.open(result.report).manifest.provenance.dagster_run_id
    versions = {node: event.tags["dagster/data_version"] for node, event in made.items()}
    assert versions == {(state.asset, state.partition): state.fingerprint for state in result.assets}
    assert made["trajectories", "0"].metadata["steps"].value == 203
    assert "Sign" in made["prompts", "0"].metadata["sample_prompt"].value
    assert "data:image/png" in made["awr_policy", "real/0"].metadata["curves"].value
    assert "/runs/" in made["awr_policy", "real/0"].metadata["mlflow"].value
    stored = {
        (state.asset, check.name) for state in result.assets for check in Artifact.open(state.path).manifest.checks
    }
    described = {(check.asset_key.path[1], check.check_name): check.description for check in checks if check.passed}
    assert described.keys() == stored
    assert described["hidden_states", "labels_differ"] == "Passed on 0-1."


@pytest.mark.slow
def test_the_ui_and_the_command_line_reuse_each_others_artifacts(launch, toy_home):
    [reused] = launch("returns", "1").get_asset_materialization_events()
    assert reused.materialization.metadata["state"].value == "reused"

    [built] = launch("returns", "1", ["returns.gamma=0.5"]).get_asset_materialization_events()
    states = materialize(load_experiment(TOY, {"returns.gamma": 0.5}), toy_home, until="returns").assets
    assert [(state.name, state.state) for state in states[-2:]] == [("returns[0]", "built"), ("returns[1]", "reused")]
    assert built.materialization.tags["dagster/data_version"] == states[-1].fingerprint


@pytest.mark.slow
def test_the_jobs_launchpad_means_the_same_as_set_and_its_run_is_kept(launch, toy_home):
    overrides = ["awr.arms=[bc]", "awr.seeds=[7]"]
    assert launch(overrides=overrides).success
    assert {state.state for state in status(load_experiment(TOY, overrides), toy_home).assets} == {"fresh"}
    assert load_experiment("toy@2", home=toy_home).awr.seeds == (7,)


@pytest.mark.slow
def test_an_asset_builds_the_inputs_that_it_lacks_with_their_checks_and_never_takes_the_latest(launch):
    result = launch("returns", "0", ["dataset.steps_per_shard=101"])
    assert materialised_by(result) == ["trajectories[0]", "returns[0]"]
    assert result.get_asset_materialization_events()[0].materialization.metadata["steps"].value == 101
    assert {check.asset_key.path[1] for check in result.get_asset_check_evaluations()} == {"trajectories", "returns"}


def test_a_run_of_some_shards_builds_no_other(launch):
    result = launch(["returns", "probes"], "0", ["returns.gamma=0.5"])
    assert materialised_by(result) == ["returns[0]"]
    assert "It needs returns[1]" in failure_of(result)


@pytest.mark.slow
def test_an_input_that_fails_is_red_and_the_chosen_asset_stays_as_it_was(launch, toy_home, monkeypatch):
    monkeypatch.setenv("TOY_FAULT", "crash")
    result = launch("hidden_stats", overrides=["labeller.width=5"])
    assert "hidden_states[0] failed: RuntimeError: the model fell over" in failure_of(result)
    assert red_in(toy_home) == {"hidden_states"}
    assert set(checks_in(toy_home, "hidden_stats").values()) == {"SUCCEEDED"}


@pytest.mark.parametrize(
    ("fault", "asset", "expected"),
    [
        ("nan", "hidden_states", {"values_are_finite": "FAILED"}),
        ("short", None, {"rows_line_up": "FAILED"}),
        ("crash", "hidden_states", {}),
    ],
)
def test_of_a_failed_assets_checks_only_the_one_that_it_fails_is_red(
    launch, toy_home, monkeypatch, fault, asset, expected
):
    monkeypatch.setenv("TOY_FAULT", fault)
    assert not launch(asset, "0" if asset else None, ["labeller.width=5"]).success
    shown = checks_in(toy_home, "hidden_states")
    assert {name: state for name, state in shown.items() if state != "SKIPPED"} == expected
    assert len(shown) == 4


@pytest.mark.parametrize(
    ("overrides", "asset"),
    [
        ([f"env.name={TOYS}:WrongWidth"], "ppo_policy"),
        ([f"labeller.template={TOYS}:door_features"], "prompts"),
        ([f"awr.encoder={TOYS}:shout"], "awr_policy"),
        ([f"labeller.backend={TOYS}:Signs"], "hidden_states"),
    ],
)
def test_a_refused_job_turns_red_the_first_asset_that_would_have_failed(launch, toy_home, overrides, asset):
    result = launch(overrides=overrides)
    assert [event.step_key for event in result.get_step_failure_events()] == ["prepare"]
    assert red_in(toy_home) == {asset}


@pytest.mark.slow
def test_the_job_and_reindex_each_report_again_what_dagster_has_lost(launch, toy_home, monkeypatch):
    assert launch(assets=["returns"]).success
    with monkeypatch.context() as patch:
        patch.setattr("pipeline.definitions.withdraw_unreached", lambda *_: None)  # as if the runs had died
        assert not launch("ppo_policy", overrides=["no.such=key"]).success
        assert not launch("trajectories", "1", overrides=["no.such=key"]).success
    assert red_in(toy_home) == {"ppo_policy", "trajectories"}

    returns = dg.AssetKey(["toy", "returns"])
    with open_instance(Home.at(toy_home)) as instance:
        instance.wipe_assets([returns])
    reported_again = materialised_by(launch(assets=["returns"]))
    assert sorted(reported_again) == ["ppo_policy", "returns[0]", "returns[1]", "trajectories[1]"]
    assert red_in(toy_home) == set()

    with open_instance(Home.at(toy_home)) as instance:
        instance.wipe_assets([returns])
        rebuild_views(Home.at(toy_home), fresh=False)
        assert instance.get_materialized_partitions(returns) == {"0", "1"}


def test_a_failed_check_fails_the_asset_and_publishes_nothing(launch, monkeypatch):
    monkeypatch.setenv("TOY_FAULT", "alike")
    result = launch("hidden_states", "0", ["labeller.width=5"])
    assert not result.success
    assert [check.check_name for check in result.get_asset_check_evaluations() if not check.passed] == ["labels_differ"]
    assert result.get_asset_materialization_events() == []


def test_generations_join_the_graph_only_when_the_model_generates(tmp_path):
    graph = build_definitions("qwen3-vl-4b", Home.at(tmp_path)).resolve_asset_graph()
    parents = graph.get(dg.AssetKey(["qwen3-vl-4b", "hidden_states"])).parent_keys
    assert sorted(key.path[1] for key in parents) == ["generations", "prompts"]


@pytest.mark.slow
def test_a_skill_that_is_launched_before_its_turn_builds_those_before_it(tmp_path):
    settings, home = [SKILL, "skills.modules=classic/place_table"], Home.at(tmp_path)
    key, definitions = dg.AssetKey(["skills-smoke", "skill"]), build_definitions("skills-smoke", home, settings)
    job = definitions.resolve_implicit_job_def_def_for_assets([key])
    with open_instance(home) as instance:
        events = job.execute_in_process(
            instance=instance, partition_key="1", asset_selection=[key]
        ).get_asset_materialization_events()
    first, second = status(load_experiment("skills-smoke", settings), tmp_path).assets[:2]
    assert (first.state, second.state) == ("fresh", "fresh")
    assert [event.materialization.tags["dagster/data_version"] for event in events] == [
        first.fingerprint,
        second.fingerprint,
    ]


def test_a_failed_preflight_fails_every_step_of_the_run(toy_home):
    definitions = build_definitions(
        str(TOY), Home.at(toy_home), [f"labeller.backend={TOYS}:Signs", "returns.gamma=0.5"]
    )
    keys = [dg.AssetKey(["toy", asset]) for asset in ("returns", "hidden_states")]
    with open_instance(Home.at(toy_home)) as instance:
        result = definitions.resolve_implicit_job_def_def_for_assets(keys).execute_in_process(
            instance=instance, partition_key="0", asset_selection=keys, raise_on_error=False
        )
    assert (len(result.get_step_failure_events()), result.get_asset_materialization_events()) == (2, [])


def test_a_failed_partition_spares_the_others_and_what_follows_them_with_their_checks(toy_home):
    (build(toy_home)["trajectories[1]"].path / "steps.zarr/rewards/c/0").unlink()
    settings = ["labeller.history=1", "labeller.every=2"]
    definitions = build_definitions(str(TOY), Home.at(toy_home), settings)
    keys = [dg.AssetKey(["toy", asset]) for asset in ("prompts", "hidden_states")]
    tags = {"dagster/asset_partition_range_start": "0", "dagster/asset_partition_range_end": "1"}
    with open_instance(Home.at(toy_home)) as instance:
        result = definitions.resolve_implicit_job_def_def_for_assets(keys).execute_in_process(
            instance=instance, tags=tags, asset_selection=keys, raise_on_error=False
        )
    assert [event.step_key for event in result.get_step_failure_events()] == ["toy__prompts"]
    made = [(event.asset_key.path[1], event.partition) for event in result.get_asset_materialization_events()]
    assert made == [("prompts", "0"), ("hidden_states", "0")]
    assert {check.asset_key for check in result.get_asset_check_evaluations()} == set(keys)


def test_an_error_in_the_dispatching_ends_the_run_and_is_raised(toy_home, monkeypatch):
    def refuse(self, step):
        raise OSError("the home has gone")

    monkeypatch.setattr(InProcessExecutor, "add", refuse)
    with pytest.raises(OSError, match="has gone"):
        materialize(load_experiment(TOY, ["awr.beta=5"]), toy_home)


def test_behind_a_failure_no_op_is_skipped_since_dagster_would_hang_on_that(toy_home):
    (build(toy_home)["trajectories[0]"].path / "episodes.parquet").unlink()
    job = build_definitions(str(TOY), Home.at(toy_home), ["labeller.every=2"]).get_job_def("run_toy")
    with open_instance(Home.at(toy_home)) as instance:
        result = job.execute_in_process(
            {"resources": {"experiment": {"config": {"assets": ["hidden_states"]}}}}, instance, raise_on_error=False
        )
    skipped = {event.step_key for event in result.all_events if event.is_step_skipped}
    assert [event.step_key for event in result.get_step_failure_events()] == ["build_prompts"]
    assert {"build_returns", "build_awr_policy_baseline"} <= skipped
    assert not {"build_hidden_states", "build_hidden_stats", "build_report"} & skipped
