from typing import Annotated

import pytest

from assets.planner.plan import make_plan
from assets.planner.selection import Selection
from assets.registry import GRAPH, partitions_read
from ops.settings import AddedLater, Settings
from pipeline import BadInput, load_experiment
from pipeline.commands.run import dry_run
from resources.home.layout import Record
from resources.models.revisions import ModelResolver
from tests.helpers import MODEL, TOY, TOYS

ARMS = {"baseline", "real", "zero", "shuffled", "lexical", "untrained"}
UNTRAINED = {"untrained_states", "untrained_stats", "untrained"}
LEXICAL = {"lexical_states", "lexical_stats", "lexical"}
LABELLED = {"hidden_states", "probes", "hidden_stats", "real", "shuffled", "report", *UNTRAINED}
PROMPTED = {"prompts", *LABELLED, *LEXICAL}
AFTER_DATA = {*ARMS, "report"}
AFTER_PPO = {"trajectories", "returns", *PROMPTED, *AFTER_DATA}


@pytest.fixture
def plan(tmp_path):
    record = Record(tmp_path / "models.json")
    sizes = {MODEL: 576, "same/width": 576, "other/width": 960}
    record.update({f"{name}@main": {"revision": "a" * 40, "width": w, "layers": 30} for name, w in sizes.items()})
    record.update({f"{MODEL}@newer": {"revision": "b" * 40, "width": 576, "layers": 30}})

    def plan(*overrides, until=None):
        made = make_plan(load_experiment("smoke", overrides), ModelResolver(record, online=False), until)
        return {step.name: step.fingerprint for step in made.steps.values()}

    return plan


def changed(before, after):
    """What differs among the steps that both have. Policies and evaluations are named by their player."""
    names = [name for name in before.keys() & after.keys() if before[name] != after[name]]
    return {name.split("[")[1].split("/")[0] if "/" in name else name.split("[")[0] for name in names}


def test_fingerprints_are_those_that_stores_already_hold(plan):
    """If this fails, an upgrade would rebuild users' stores. See `AddedLater`."""
    golden = {
        "ppo_policy": "8f195f4c49f279b776953dee",
        "trajectories[0]": "2d6e5df07dafa26d652c5678",
        "returns[0]": "f685a06d4527e27d399de3b2",
        "prompts[0]": "bf283545ccc4c4ac5065cf37",
        "hidden_states[0]": "c4f78880d8de6a06f224fae8",
        "hidden_stats": "31067c0a8a4375980a74f85b",
    }
    assert {name: plan()[name] for name in golden} == golden
    golden = {
        "awr_policy[real/0]": "c80ec1474750ebd516e2de6e",
        "evaluation[baseline/0]": "cd838fa5b3454a12d4f22a9a",
        "evaluation[real/0]": "d390470261bbe32a5b4a5d2c",  # the releases' lack its unseen texts, and are made again
    }
    assert {name: plan("awr={beta: 10, early_stopping: false}")[name] for name in golden} == golden


@pytest.mark.parametrize(
    ("override", "expected"),
    [
        ("name=other", set()),
        ("execution={device: cpu, label_batch_size: 2, checkpoint_seconds: 1}", set()),
        ("awr.beta=AUTO", set()),
        ("awr.learning_rate=0.0010", set()),
        ("awr.early_stopping=false", AFTER_DATA),
        ("labeller.layer=-27", set()),
        ("awr.beta=5", AFTER_DATA),
        ("awr.shuffle_bank=99", {"shuffled", "report"}),
        ("awr.batch_size=32", AFTER_DATA),
        ("awr.seeds=[0, 1, 2]", {"report"}),
        ("awr.arms=[auto, bc]", {"report"}),
        ("returns.gamma=0.9", {"returns", "probes", *AFTER_DATA}),
        ("probes.samples=100", {"probes", "report"}),
        ("evaluation.curve=2", AFTER_DATA),
        ("labeller.pooling=mean", LABELLED),
        ("labeller.layer=5", LABELLED),
        ("labeller.revision=newer", LABELLED),
        ("labeller.model=same/width", LABELLED),
        ("labeller.model=other/width", {"zero", *LABELLED, *LEXICAL}),
        ("labeller={pool_over: prompt, temperature: 1, generation_seed: 4, layers: [4]}", set()),
        ("labeller.generate_tokens=8", LABELLED),
        ("labeller.inputs=image", PROMPTED),
        ("labeller.history=2", PROMPTED),
        ("labeller.every=7", PROMPTED),
        ("labeller.template=full", PROMPTED),
        ("dataset.shards=3", {"hidden_stats", "untrained_stats", "lexical_stats", "probes", *AFTER_DATA}),
        ("dataset.num_envs=2", AFTER_PPO),
        ("ppo.num_envs=8", {"ppo_policy", "ppo", *AFTER_PPO}),
        ("seed=1", {"ppo_policy", "ppo", *AFTER_PPO}),
        ("env.time_limit=50", {"ppo_policy", "ppo", "random", *AFTER_PPO}),
        ("evaluation.episodes=5", {"ppo", "random", *AFTER_DATA}),
    ],
)
def test_a_setting_changes_exactly_the_fingerprints_it_should(plan, override, expected):
    assert changed(plan(), plan(override)) == expected


def test_evaluation_settings_leave_the_policies_alone(plan):
    assert plan(until="awr_policy") == plan("evaluation.episodes=5", until="awr_policy")


@pytest.mark.parametrize(
    ("key", "file", "suffix", "content"),
    [("labeller.template", "t.jinja", "", "Look: {{ scene }}"), ("env.name", "e.py", ":Signs", TOYS.read_text())],
    ids=["template", "module"],
)
def test_files_count_by_content_not_by_path(plan, tmp_path, key, file, suffix, content):
    def plan_with(folder, text):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / file).write_text(text)
        return plan(f"{key}={tmp_path / folder / file}{suffix}")

    first = plan_with("a", content)
    assert plan_with("b", content) == first
    assert "prompts" in changed(first, plan_with("c", content + "# edited"))


def test_a_later_setting_stays_out_of_the_hash_while_it_keeps_the_old_behaviour():
    class Old(Settings):
        rate: float = 1

    class New(Old):
        momentum: Annotated[float, AddedLater(old_behaviour=0)] = 0

    assert New().identity() == Old().identity()
    assert New(momentum=0.9).identity() != Old().identity()


def test_until_plans_only_ancestors_and_never_asks_about_the_model(plan):
    assets = {name.split("[")[0] for name in plan("labeller.model=/no/such/folder", until="returns")}
    assert assets == {"ppo_policy", "trajectories", "returns"}


def test_every_asset_comes_after_its_inputs():
    order = list(GRAPH)
    late = {(k.name, e.asset) for k in GRAPH.values() for e in k.inputs if order.index(e.asset) >= order.index(k.name)}
    assert late == {("skill", "skill"), ("random_skill", "random_skill")}
    [chain] = GRAPH["skill"].inputs
    assert partitions_read(chain, load_experiment("skills-demo"), ["2"]) == {"2": ["0", "1"]}


@pytest.mark.parametrize(
    ("override", "words"),
    [("labeller.layer=31", "0 to 30"), ("labeller.width=9", "576 wide"), ("labeller.layer=0", "alike")],
)
def test_a_labeller_that_the_model_cannot_be_is_refused(plan, override, words):
    with pytest.raises(BadInput, match=words):
        plan(override)


def test_the_model_folder_of_a_users_back_end_counts_by_content(plan, tmp_path):
    def plan_with(folder, weights):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "weights.npy").write_text(weights)
        return plan(f"labeller.backend={TOYS}:HashLabeller", "labeller.width=4", f"labeller.model={tmp_path / folder}")

    assert plan_with("a", "old") == plan_with("b", "old") != plan_with("c", "new")


def test_labels_that_nothing_reads_are_planned_only_when_they_are_named(tmp_path):
    def assets(*settings, **choice):
        experiment = load_experiment(TOY, ["awr.arms=[bc]", "probes.enabled=false", *settings])
        return {state.asset for state in dry_run(experiment, tmp_path, **choice)[0].assets}

    labels = {"prompts", "hidden_states", "hidden_stats"}
    assert (
        assets()
        == assets(until="report")
        == {"ppo_policy", "trajectories", "returns", "awr_policy", "evaluation", "report"}
    )
    assert labels <= assets(until="hidden_stats") == assets(selection=Selection(["hidden_stats"]))
    for reader in ("probes.enabled=true", "awr.arms=[shuffled]", "schedule.sensor=true"):
        assert labels <= assets(reader)
    assert assets("awr.arms=[lexical]") & labels == {"prompts"}
