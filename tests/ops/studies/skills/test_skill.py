"""The loop, on real Classic, against an endpoint with scripted replies."""

import json
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest

from ops.studies.skills.library import read_library
from ops.studies.skills.record import SkillRecord
from pipeline import CraftlineError, load_policy, open_trajectories
from resources.store.artifact import Artifact
from resources.store.tables import read_table
from resources.store.tensors import WEIGHTS, read_tensors
from tests.chat import chat_endpoint
from tests.helpers import CRAFTLINE, build, eventually, names_in, run_json

WOOD, TABLE, PICKAXE = (module.source for _, module in read_library(["classic/make_wood_pickaxe"]))
DIAMOND = WOOD.replace("wood", "diamond")
TOO_LITTLE_WOOD = TABLE.replace("n=2", "n=1")
SCRIPT = [
    *("Wood. <script>alert(1)</script>", f"```python\nimport os\n{WOOD}```", f"<think>Hm.</think>```\n{WOOD}```"),
    *("It has had too little practice.", "KEEP"),
    *("A diamond.", DIAMOND, "It has no pickaxe.", "KEEP"),
    *("A table.", TOO_LITTLE_WOOD, "It needs two wood.", f"Corrected:\n```python\n{TABLE}```"),
    *("Anything.", "I can't.", "I still can't."),
]
SMALL = ("ppo.total_steps=1e5", "skills.episode_steps=100", "evaluation={episodes: 128, max_steps: 100}")
LOOP = (
    *SMALL,
    "skills={modules: [], proposals: 4, retries: 1, trial_steps: 6144, against_ppo: false}",
    "skills={controls: tasks, compared: [2, 3]}",
    "skills.writer.backend=openai",
    "execution.checkpoint_seconds=0",
)
SET_LOOP = [f"--set={setting}" for setting in LOOP]


@pytest.fixture(scope="module")
def loop(tmp_path_factory):
    """A run that is killed while it trains the third skill, and then the same command again."""
    home, script = tmp_path_factory.mktemp("skills"), iter(SCRIPT)
    with chat_endpoint(lambda _: next(script)) as server:
        arguments = ["run", "skills-demo", "--home", home, *SET_LOOP, f"--set=execution.writer_url={server.url}"]
        with subprocess.Popen([CRAFTLINE, *arguments]) as first:
            eventually(lambda: first.poll() is not None or any(home.glob("checkpoints/skill/*/*/practice-1-*")), 900)
            first.kill()
        asked_before, result = len(server.asked), run_json(*arguments)
    skills = [Artifact.open(row["path"]) for row in result["assets"] if row["asset"] == "skill"]
    return home, result, skills, server.asked, asked_before


@pytest.mark.slow
def test_killed_at_the_third_skill_a_run_resumes_there_and_asks_nothing_twice(loop):
    _, result, _, asked, asked_before = loop
    assert names_in(result, "reused") == {"skill[0]", "skill[1]"}
    assert asked_before == 13
    assert len({json.dumps(body) for body in asked}) == len(asked) == len(SCRIPT)


@pytest.mark.slow
def test_broken_code_is_repaired_a_failure_is_recorded_and_a_trial_leads_to_a_correction(loop):
    wood, diamond, table, nonsense = map(SkillRecord.read, loop[2])
    assert [r.status for r in (wood, diamond, table, nonsense)] == ["learned", "failed", "learned", "failed"]
    assert "Imports are not allowed" in wood.validations[0].error
    assert wood.validations[0].error in wood.exchanges[2].prompt
    assert (diamond.reason, diamond.steps) == ("Its trial reached 0%, and needs 5%.", 6144)
    assert "0 of 128 episodes succeeded" in diamond.exchanges[2].prompt
    assert "It failed to learn collect_diamond" in table.exchanges[0].prompt
    assert [exchange.purpose for exchange in table.exchanges] == ["propose", "write", "analyse", "refine"]
    assert table.tasks == ["collect_wood ×2", "place_table"]
    assert table.tests[0].success < 0.8 <= table.tests[-1].success
    assert read_table(loop[2][2], "curves.parquet")["step"].to_list() == list(range(2048, table.steps + 1, 2048))
    assert (nonsense.name, len(nonsense.validations), nonsense.tokens) == (None, 2, 300)
    assert {name.split("/")[0] for name in read_tensors(loop[2][2], "weights.safetensors")} == {*table.uses, table.name}


@pytest.mark.slow
def test_the_report_has_the_graph_the_errors_and_the_episodes_and_a_models_words_stay_text(loop):
    report = Path(loop[1]["report"])
    summary, page = json.loads((report / "summary.json").read_text()), (report / "index.html").read_text()
    assert (summary["deepest"], summary["tokens"]) == ("place_table", 100 * len(SCRIPT))
    table = summary["skills"][2]
    assert table["success"] == table["achievement_rate"] > 0.55
    for part in ('id="graph"', "Rejected: line 1: Imports", "A success: it finished collect_wood ×2", "&lt;script&gt;"):
        assert part in page
    assert "<script>" not in page


@pytest.mark.slow
def test_a_control_gets_every_step_that_its_skill_was_built_on_and_learns_too(loop):
    report = Path(loop[1]["report"])
    rows = json.loads((report / "summary.json").read_text())["skills"]
    steps = [
        Artifact.open(row["path"]).manifest.summary["steps"]
        for row in loop[1]["assets"]
        if row["asset"] == "skill_control"
    ]
    assert steps == [sum(row["steps"] for row in rows[:3]), 0] == [rows[2]["steps_in_all"], 0]
    assert [list(row["controls"]) for row in rows] == [[], [], ["tasks"], []]
    control = rows[2]["controls"]["tasks"]
    assert control["goal_rate"] > 0.55
    # Now and then an arrow breaks a table in the step that it is placed, and only the game's achievement counts it.
    assert round(128 * (control["achievement_rate"] - control["goal_rate"])) in (0, 1, 2)
    assert control["difference"]["mean"] == rows[2]["achievement_rate"] - control["goal_rate"]
    assert 'id="controls"' in (report / "index.html").read_text()


@pytest.mark.slow
def test_each_trained_skill_and_control_is_an_mlflow_run(loop):
    from resources.home.layout import Home
    from resources.tracking.mlflow_tracker import Tracker

    [control] = loop[0].glob("store/skill_control/*/weights.safetensors")
    trained = {
        *(("skill", skill.manifest.fingerprint) for skill in loop[2][:3]),
        ("skill_control", control.parent.name),
    }
    assert {model.key for model in Tracker(Home.at(loop[0])).registered_versions()} == trained


@pytest.mark.slow
def test_the_replies_alone_replay_the_run_byte_for_byte(loop, tmp_path):
    shutil.copytree(loop[0] / "replies", tmp_path / "replies")
    built = build(tmp_path, *LOOP, until="skill", source="skills-demo")
    assert [skill.manifest.digest for skill in built.values()] == [skill.manifest.digest for skill in loop[2]]


@pytest.mark.slow
def test_a_skill_policy_plays_trajectories_for_the_main_graph(loop, tmp_path):
    home = shutil.copytree(loop[0] / "store", tmp_path / "store").parent
    main = ("study=main", "dataset={played_by: skills, labelled: false, shards: 1, steps_per_shard: 800}")
    built = build(
        home,
        *LOOP,
        *main,
        "awr={arms: [bc], seeds: [0], steps: 5, width: 8}",
        "evaluation.video=none",
        source="skills-demo",
    )
    assert not any(name.startswith("skill[") for name in built.rebuilt)
    assert built["report"].read_json("summary.json")["references"]["skills"]["achievements"]["place_table"] > 0.55
    policy = load_policy(loop[2][2].path)
    for episode in open_trajectories(built["trajectories[0]"].path).episodes():
        logits = policy.logits(episode.observations[:-1])
        log_probs = logits - np.log(np.exp(logits).sum(1, keepdims=True))
        np.testing.assert_allclose(log_probs[np.arange(len(logits)), episode.actions], episode.log_probs, atol=1e-4)


def statuses(built):
    return [(record.status, record.reason) for record in map(SkillRecord.read, built.values())]


@pytest.mark.parametrize(
    ("setting", "first", "asked"),
    [("skills.token_budget=150", "skills.token_budget is spent", 2), ("skills.on_failure=stop", "was rejected", 3)],
)
def test_the_loop_stops_cleanly(tmp_path, setting, first, asked):
    with chat_endpoint(lambda _: "No.") as server:
        settings = (*LOOP, setting, f"execution.writer_url={server.url}")
        built = build(tmp_path, *settings, until="skill", source="skills-demo")
    (status, reason), *rest = statuses(built)
    assert (status, len(server.asked)) == ("failed", asked)
    assert first in reason
    assert rest == [("not tried", f"The loop had stopped. {reason}")] * 3
    with pytest.raises(CraftlineError, match="never trained"):
        load_policy(built["skill[0]"].path)
    with pytest.raises(CraftlineError, match="No skill was learned"):
        build(tmp_path, *settings, "study=main", "dataset.played_by=skills", until="skill_policy", source="skills-demo")


@pytest.mark.slow
def test_without_its_reward_a_skill_is_not_learned_and_the_steps_run_out(tmp_path):
    (tmp_path / "1.py").write_text(WOOD.replace("n):", "n):\n    n = 3").replace("after):", "after):\n    return 0"))
    (tmp_path / "2.py").write_text(DIAMOND)
    settings = (*SMALL, f"skills.modules={tmp_path}", "ppo.total_steps=20480")
    built = build(tmp_path / "home", *settings, until="skill", source="skills-demo")
    assert built["skill[0]"].manifest.summary["success"] < 0.1
    assert statuses(built)[1] == ("not tried", "ppo.total_steps is spent.")


@pytest.mark.slow
@pytest.mark.parametrize("bonus", ["rnd", "e3b"])
def test_a_curiosity_bonus_reaches_the_experts(tmp_path, bonus):
    settings = (*SMALL, "skills.modules=classic/collect_wood", "ppo.total_steps=2048", f"ppo.bonus={bonus}")
    off, on = (
        build(tmp_path, *settings, f"ppo.bonus_weight={weight}", until="skill", source="skills-demo")["skill[0]"]
        for weight in (0, 0.1)
    )
    assert read_table(on, "curves.parquet")["bonus"][0] > 0
    assert on.manifest.files["weights.safetensors"] != off.manifest.files["weights.safetensors"]


@pytest.mark.slow
def test_wood_table_pickaxe_reaches_80_percent_within_150_000_steps(tmp_path):
    built = build(tmp_path, "skills.modules=classic/make_wood_pickaxe", until="skill", source="skills-demo")
    records = list(map(SkillRecord.read, built.values()))
    assert (records[-1].name, records[-1].status) == ("make_wood_pickaxe", "learned")
    assert records[-1].tests[-1].success >= 0.8
    assert sum(record.steps for record in records) <= 150_000


@pytest.mark.slow
def test_a_skill_and_its_control_learn_through_craftaxs_encoder(tmp_path):
    wood = "skills={modules: classic/collect_wood, against_ppo: false, controls: tasks, compared: [0]}"
    built = build(
        tmp_path, *SMALL, wood, "ppo.encoder=craftax", assets=["skill", "skill_control"], source="skills-demo"
    )
    assert built["skill[0]"].manifest.summary["status"] == "learned"
    assert len(built) == 2
    for checkpoint in built.values():
        first_layers = [array for name, array in read_tensors(checkpoint, WEIGHTS).items() if "hidden_0/kernel" in name]
        assert {len(array) for array in first_layers} in ({433}, {434})  # a control also reads which task it is on
        assert load_policy(checkpoint.path).logits(np.zeros((2, 1345))).shape == (2, 17)
