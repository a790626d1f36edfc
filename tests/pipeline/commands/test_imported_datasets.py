import json

import dagster as dg
import numpy as np
import polars as pl
import pytest

from assets.planner.status import status_of
from ops.envs.settings import CLASSIC, CLASSIC_PIXELS
from ops.llm.labels.settings import STATS
from pipeline import BadInput, load_experiment, open_trajectories, status
from pipeline.definitions import build_definitions
from pipeline.executors.executor import PendingSteps, step_id_of
from pipeline.orchestration.dagster_instance import open_instance
from resources.files import sha256_of_file
from resources.home.layout import Home
from resources.store.tensors import read_tensors
from tests.helpers import TOY, build, names_in
from tests.pipeline.commands.old_files import ENVS, episodes_in, health_labels, real_play, save

ON_OLD = [
    f"env={{name: {CLASSIC}, time_limit: null}}",
    "dataset.imported=old",
    "evaluation={episodes: 4, max_steps: 10}",
    "awr.seeds=[0]",
]


def sets(*overrides):
    return [f"--set={override}" for override in [*ON_OLD, *overrides]]


@pytest.fixture
def home(tmp_path):
    return tmp_path / ".craftline"


@pytest.mark.slow
@pytest.mark.parametrize("game", [CLASSIC, pytest.param(CLASSIC_PIXELS, marks=pytest.mark.slow)])
def test_the_whole_graph_runs_on_an_import_and_its_lineage_reaches_each_file(cli, tmp_path, game):
    play, numbers = real_play(game), [0, 1, 2, 3, 4, 5, 8]
    folder = save(tmp_path / "old", play, numbers)
    cli("import", folder, "--name=old", "--shard-steps=400")
    frames = (
        [f"env.name={game}", "labeller.inputs=image", "awr={arms: [real], steps: 2}"] if game == CLASSIC_PIXELS else []
    )
    reply = cli("run", TOY, *sets(*frames, "returns.gamma=0.9"), "--json")
    assert reply.status == 0, reply.err
    rows = reply.json["assets"]
    assert "ppo_policy" not in {row["asset"] for row in rows}

    returns = pl.concat(pl.read_parquet(f"{row['path']}/returns.parquet") for row in rows if row["asset"] == "returns")
    expected = [
        sum(0.9**later * reward for later, reward in enumerate(play.reward[steps, env].tolist()))
        for env, steps in episodes_in(play, numbers)
    ]
    assert sorted(returns.filter(step=0)["return_to_go"]) == pytest.approx(sorted(expected))
    ancestors = cli("lineage", reply.json["report"], "--json").json["artifacts"]
    files = {file["path"]: file["sha256"] for ancestor in ancestors for file in ancestor["files"]}
    assert files == {str(path): sha256_of_file(path) for path in folder.iterdir()}


@pytest.mark.slow
def test_sources_mix_and_each_grows_without_disturbing_the_others(cli, tmp_path, home):
    old = save(tmp_path / "old", real_play(), [0, 1])
    cli("import", old, "--name=old")
    cli("import", save(tmp_path / "games", real_play(), [4, 5]), "--name=my-games")
    smoke_ppo = json.dumps(load_experiment("smoke").ppo.model_dump())  # other tests compile the game for these sizes
    mixed = [
        *ON_OLD,
        f"ppo={smoke_ppo}",
        "dataset.imported=[old, my-games]",
        "dataset.with_ppo=true",
        "dataset.shards=1",
    ]
    built = build(home, *mixed, "awr.arms=[real]", until="awr_policy")
    shards = [ref.partition for ref in built["awr_policy[real/0]"].manifest.inputs if ref.asset == "hidden_states"]
    assert shards == ["0", "old/0", "my-games/0"]
    copy, original = (built[f"{asset}[old/0]"].path / "episodes.parquet" for asset in ("trajectories", "imported"))
    assert copy.samefile(original)

    cli("import", save(old, real_play(), [8]), "--name=old")
    reply = cli("backfill", TOY, "--assets=hidden_states", *sets(*mixed, "dataset.shards=2"), "--json")
    new = {f"{asset}[{shard}]" for asset in ("trajectories", "prompts", "hidden_states") for shard in ("1", "old/1")}
    assert names_in(reply.json, "built") == new
    pending = PendingSteps(Home(home))
    for step in status_of(load_experiment(TOY, mixed), Home(home)).plan.steps.values():
        pending.add(step, None)
        assert pending.read(step_id_of(step))[0] == step


@pytest.mark.slow
def test_the_sensor_sees_files_that_are_imported_later(cli, tmp_path, home):
    cli("import", save(tmp_path / "old", real_play(), [0]), "--name=old")
    build(home, *ON_OLD, until="hidden_states")
    repository = build_definitions(str(TOY), Home(home), [*ON_OLD, "schedule.sensor=true"]).get_repository_def()
    with open_instance(Home(home)) as instance:

        def look():
            context = dg.build_sensor_context(instance, repository_def=repository)
            return repository.get_sensor_def("label_new_shards").evaluate_tick(context).run_requests

        assert look() == []
        cli("import", save(tmp_path / "old", real_play(), [5]), "--name=old")
        [request] = look()
        assert request.tags["craftline/shards"] == "1"
        repository.get_job("run_toy").execute_in_process(request.run_config, instance)
        assert look() == []


@pytest.mark.slow
def test_kept_labels_train_without_their_missing_steps_and_another_labeller_is_refused(cli, tmp_path, home, labelled):
    play = real_play()
    labels = health_labels(play)
    is_missing = np.random.default_rng(2).random(play.done.shape) < 0.3
    labels[is_missing] = 0
    cli("import", save(tmp_path / "old", play, range(12), hidden_state=labels), "--name=old", "--shard-steps=700")
    keeping = [*ON_OLD, "dataset.keep_labels=true", "awr.arms=[baseline, real, zero, shuffled]"]
    built = build(home, *keeping, until="awr_policy")
    assert labelled == []

    used, usable = [], 0
    for env, steps in episodes_in(play, range(12)):
        used += [labels[step, env] for step in steps[::3] if not is_missing[step, env]]
        usable += sum(not is_missing[steps[position - position % 3], env] for position in range(len(steps)))
    assert read_tensors(built["hidden_stats"], STATS)["mean"] == pytest.approx(np.mean(used, axis=0, dtype=float))
    assert usable < play.done.size
    built = build(home, *keeping, "awr.arms=auto", until="awr_policy")
    for arm in ("baseline", "real", "zero", "shuffled", "lexical"):
        summary = built[f"awr_policy[{arm}/0]"].manifest.summary
        assert summary["training_steps"] + summary["validation_steps"] == usable
    with pytest.raises(BadInput, match="no longer gives the vectors"):
        build(home, *keeping, until="evaluation")


def test_doctor_tries_the_labeller_even_where_every_label_is_kept(cli, tmp_path, monkeypatch):
    cli("import", save(tmp_path / "old", real_play(), [0], hidden_state=health_labels(real_play())), "--name=old")
    monkeypatch.setenv("TOY_FAULT", "nan")
    checks = cli("doctor", TOY, *sets("dataset.keep_labels=true"), "--json").json["checks"]
    assert [check["name"] for check in checks if check["result"] == "failed"] == ["model"]


@pytest.mark.slow
def test_labels_that_were_exported_and_kept_evaluate_with_the_labeller_that_made_them(cli, tmp_path, home):
    cli("import", save(tmp_path / "old", real_play(), range(6)), "--name=old")
    first = build(home, *ON_OLD, until="hidden_stats")
    cli("export", TOY, *sets(), "--format=npz", "--output=out")
    cli("import", "out", "--name=again")
    again = build(home, *ON_OLD, "dataset={imported: again, keep_labels: true}", "awr.arms=[real]")
    assert again["hidden_states[0]"].manifest.settings["kept"]
    means = [read_tensors(built["hidden_stats"], STATS)["mean"] for built in (first, again)]
    assert np.array_equal(*means)
    assert again["evaluation[real/0]"].manifest.summary["episodes"] == 4


@pytest.mark.slow
def test_probes_find_health_planted_in_imported_labels_and_not_in_shuffled_ones(cli, tmp_path, home):
    play = real_play()
    apart = [(number, 2 * number) for number in range(12)]  # many short episodes, for an interval
    folder = save(tmp_path / "old", play, range(12), hidden_state=health_labels(play))
    for number, new in reversed(apart):
        (folder / f"trajectories_batch_{number:06}.npz").rename(folder / f"trajectories_batch_{new:06}.npz")
    cli("import", folder, "--name=old")
    keeping = ("dataset.keep_labels=true", "labeller.every=1")
    assert "from shuffled labels" in cli("run", TOY, *sets(*keeping), "--until=probes").out
    targets = build(home, *ON_OLD, *keeping, until="probes")["probes"].read_json("probes.json")["targets"]
    assert targets["health"]["hidden"]["score"] > 0.9
    assert targets["health"]["shuffled"]["score"] < 0.05
    assert targets["health"]["added"]["score"] == pytest.approx(0, abs=0.01)  # the observation has it too
    assert (targets["health"]["has_signal"], targets["action"]["has_signal"]) == (False, False)


@pytest.mark.parametrize(
    ("override", "field"),
    [
        ("dataset.imported=odl", "dataset.imported"),
        ("dataset.imported=../old", "dataset.imported"),
        ("env.name=Craftax-Symbolic-v1", "env.name"),
        ("labeller.inputs=image", "labeller.inputs"),
        ("dataset.keep_labels=true", "dataset.keep_labels"),
    ],
)
def test_settings_that_the_import_cannot_serve_are_refused(cli, tmp_path, home, override, field):
    [path] = cli("import", save(tmp_path / "old", real_play(), [0]), "--name=old", "--json").json["paths"]
    assert len(open_trajectories(path)) >= ENVS
    with pytest.raises(BadInput) as caught:
        status(load_experiment(TOY, [*ON_OLD, override]), home)
    assert caught.value.field == field


@pytest.mark.slow
@pytest.mark.parametrize("first", ["dataset.imported=plain", "dataset.imported=old"])
def test_kept_labels_of_another_labeller_never_join_those_made_here(cli, tmp_path, home, first):
    cli("import", save(tmp_path / "old", real_play(), [0], hidden_state=health_labels(real_play())), "--name=old")
    cli("import", save(tmp_path / "plain", real_play(), [4]), "--name=plain")
    is_old = first.endswith("old")
    build(home, *ON_OLD, first, f"dataset.keep_labels={is_old}", until="hidden_states")
    both = f"dataset.imported={['old', 'plain'] if is_old else ['plain', 'old']}"
    with pytest.raises(BadInput, match="canary"):
        build(home, *ON_OLD, both, "dataset.keep_labels=true", until="hidden_states")
