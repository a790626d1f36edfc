import json
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import polars as pl
import pytest
import requests
from mlflow import MlflowClient

from ops.data.settings import RETURNS
from ops.evaluation.comparison import difference_of_tables, mean_of_table
from ops.studies.preferences.reward_model import learned_reward
from ops.studies.preferences.teachers import ScriptedTeacher
from pipeline import CraftlineError, load_policy, open_trajectories
from resources.home.layout import Home
from resources.store.tables import read_table
from resources.store.tensors import read_tensors
from tests.chat import chat_endpoint
from tests.helpers import CRAFTLINE, MODEL, TOY, TOYS, build, eventually
from tests.pipeline.browser import open_page

ONE = "preferences.methods=pref_ppo"
SIGNS = (ONE, f"env.name={TOYS}:Signs", "preferences.segment_steps=4")


def trained(home, *settings, source="preferences-smoke"):
    [policy] = build(home, *settings, until="preference_policy", source=source).values()
    return policy


@pytest.mark.slow
def test_all_six_methods_run_to_a_report_with_their_rounds_and_metrics(cli):
    reply = cli("run", "preferences-smoke", "--json")
    assert reply.status == 0, reply.err
    summary = json.loads(Path(reply.json["report"], "summary.json").read_text())
    assert [arm["labels"] and arm["labels"]["mean"] for arm in summary["arms"].values()] == [None, None, *[12] * 4]
    assert summary["arms"]["pebble"]["teacher"] | {"source": 0} == {
        "source": 0,
        "queries": 12,
        "ties": 0,
        "skipped": 0,
        "decided": 12,
        "agreed": 12,
    }
    # One first round of four pairs for PPO's methods, and one for SAC's.
    assert (summary["teacher_agreement"], summary["teacher_sample"]["pairs"]) == (1, 8)
    page = Path(reply.json["report"], "index.html").read_text()
    assert {"by-steps", "by-labels", "accuracy", "correlation"} <= set(re.findall(r'id="([\w-]+)"', page))

    assert "<td>ppo.learning_rate</td><td>0.002</td>" in page  # and not SAC's unused default

    client = MlflowClient(Home.at(None).tracking_uri)
    [run] = client.search_runs(
        [client.get_experiment_by_name("preferences-smoke").experiment_id], "tags.`craftline.partition` = 'pebble/0'"
    )
    assert {
        "eval/mean_reward",
        "reward_model/train/accuracy",
        "pref/num_feed",
        "pref/ep_pred_rew_mean",
    } <= run.data.metrics.keys()

    for method in ("pref_ppo", "pebble"):
        policy = trained(".craftline", f"preferences.methods={method}")
        assert read_table(policy, "queries.parquet")["round"].to_list() == [0] * 4 + [1] * 4 + [2] * 4
        assert read_tensors(policy, "rounds/1.safetensors")["observations"].shape == (4, 2, 8, 3)
        assert read_tensors(policy, "weights.safetensors")["normaliser/std"][2] > 1.5  # a pendulum's speed
        actions = load_policy(policy.path).actions(np.ones((5, 3)))
        assert np.abs(actions).max() <= 2
        assert actions.shape == (5, 1)


@pytest.mark.slow
@pytest.mark.parametrize("method", ["pref_ppo", "pebble", "direct_pref_ppo", "direct_pebble"])
def test_the_true_reward_reaches_a_learner_only_through_the_teacher(tmp_path, monkeypatch, method):
    from ops.envs.gymnasium_env import GymnasiumVectorEnv

    def weights(home):
        return trained(tmp_path / home, f"preferences.methods={method}").manifest.files["weights.safetensors"]

    said, answer, step = [], ScriptedTeacher.answer, GymnasiumVectorEnv.step
    monkeypatch.setattr(ScriptedTeacher, "answer", lambda *given: said.append(answer(*given)) or said[-1])
    honest = weights("honest")

    def step_with_other_rewards(*arguments):
        stepped = step(*arguments)
        return stepped._replace(rewards=np.cos(stepped.rewards))

    monkeypatch.setattr(GymnasiumVectorEnv, "step", step_with_other_rewards)
    again = iter(said.copy())
    assert weights("other reward") != honest
    monkeypatch.setattr(ScriptedTeacher, "answer", lambda *_: next(again))
    assert weights("other reward, same answers") == honest


@pytest.mark.slow
@pytest.mark.parametrize(("method", "saves"), [("direct_pref_ppo", 4), ("direct_pebble", 2)])
def test_a_run_resumes_from_its_last_round_without_asking_again(tmp_path, interrupt, monkeypatch, method, saves):
    whole, asked, answer = trained(tmp_path / "whole", f"preferences.methods={method}"), [], ScriptedTeacher.answer
    monkeypatch.setattr(ScriptedTeacher, "answer", lambda *given: asked.append(1) or answer(*given))
    interrupt("training", saves)
    with pytest.raises(KeyboardInterrupt):
        trained(tmp_path, f"preferences.methods={method}")
    resumed = trained(tmp_path, f"preferences.methods={method}")
    assert (len(asked), resumed.manifest.summary["resumed_at_step"]) == (3, 128 * saves)
    assert resumed.manifest.digest == whole.manifest.digest


@pytest.mark.slow
def test_a_policy_takes_the_tuples_of_a_gymnasium_game(tmp_path):
    policy = load_policy(trained(tmp_path, "preferences.methods=ppo", "env.name=Blackjack-v1").path)
    row = np.concatenate([np.eye(32)[14], np.eye(11)[10], np.eye(2)[0]])
    np.testing.assert_array_equal(policy.logits((14, 10, 0)), policy.logits(row))


@pytest.mark.slow
def test_too_few_episodes_and_a_round_of_skips_are_reported_and_survived(tmp_path, monkeypatch):
    said = iter(["skip", "left"])
    monkeypatch.setattr(ScriptedTeacher, "answer", lambda _, pairs, __: [next(said)] * len(pairs))
    settings = ("preferences={methods: pebble, pretraining_steps: 0}", "env.time_limit=100")
    summary = build(tmp_path, *settings, source="preferences-smoke")["preferences_report"].read_json("summary.json")
    assert summary["problems"] == [
        "pebble/0, round 0: fewer than two recent episodes have 8 steps.",
        "pebble/0, round 1: every pair was skipped.",
    ]
    assert (summary["arms"]["pebble"]["teacher"]["skipped"], summary["arms"]["pebble"]["labels"]["mean"]) == (8, 4)


@pytest.mark.slow
def test_a_round_of_ties_is_no_fit_and_only_ties_fail_the_run_with_their_answers_kept(tmp_path, monkeypatch):
    said = iter(["equal", "left", "equal"])
    monkeypatch.setattr(ScriptedTeacher, "answer", lambda _, pairs, __: [next(said)] * len(pairs))
    policy = trained(tmp_path, *SIGNS)
    records = policy.read_json("rounds.json")
    assert [record["problem"] for record in records] == ["every pair was a tie", None, "every pair was a tie"]
    assert [record["correlation"] is None for record in records] == [True, False, True]
    assert [len(read_tensors(policy, f"rounds/{n}.safetensors")) > 3 for n in range(3)] == [False, True, False]

    settings = (*SIGNS, "preferences={teacher: model, budget: 8, model: {backend: openai}}")
    message = r"chose a side in none of 8 pairs \(8 tied, 0 skipped\).* preferences.model.model"
    with chat_endpoint(lambda _: json.dumps({"choice": "A"})) as server, pytest.raises(CraftlineError, match=message):
        trained(tmp_path, *settings, f"execution.teacher_url={server.url}")
    for _ in ("from its saved progress", "from the replies alone"):  # with no endpoint
        with pytest.raises(CraftlineError, match=message):
            trained(tmp_path, *settings)
        shutil.rmtree(tmp_path / "checkpoints")
    assert len(list(tmp_path.glob("store/preference_policy/*"))) == 1


@pytest.mark.slow
def test_intervals_on_returns_cover_the_luck_of_the_worlds_and_counts_have_none(tmp_path):
    built = build(tmp_path, "preferences={methods: [ppo, pref_ppo], seeds: [0, 1]}", source="preferences-smoke")
    summary = built["preferences_report"].read_json("summary.json")
    true, taught = (
        np.stack([read_table(built[f"preference_evaluation[{arm}/{n}]"], "episodes.parquet")["return"] for n in (0, 1)])
        for arm in ("ppo", "pref_ppo")
    )
    arm = summary["arms"]["pref_ppo"]
    assert tuple(arm["interval"]) == mean_of_table(taught).interval
    assert tuple(summary["differences"]["pref_ppo - ppo"]["interval"]) == difference_of_tables(taught, true).interval
    assert arm["labels"] == {"mean": 12, "interval": None, "seed_means": [12, 12]}
    assert [point["interval"] for point in arm["curve"]] == [None] * 4


@pytest.mark.slow
def test_a_model_is_asked_in_both_orders_a_disagreement_is_a_tie_and_its_answers_are_kept(tmp_path):
    def judge(body):
        """It likes clips that end on a higher sign, and otherwise always says A."""
        first, second = re.findall(r"Moment 3: Sign (\d)", body["messages"][0]["content"])
        return json.dumps({"choice": "B" if second > first else "A"})

    settings = (*SIGNS, "preferences={teacher: model, model: {backend: openai}}")
    with chat_endpoint(judge) as server:
        policy = trained(tmp_path, *settings, f"execution.teacher_url={server.url}")
    queries = read_table(policy, "queries.parquet")
    signs = np.concatenate(
        [read_tensors(policy, f"rounds/{n}.safetensors")["observations"][:, :, -1, :3].argmax(-1) for n in range(3)]
    )
    assert queries["answer"].to_list() == [("equal", "right", "left")[np.sign(b - a)] for a, b in signs]
    assert (set(queries["answer"]), set(queries["source"])) == ({"left", "right", "equal"}, {"model-labelled"})
    Home.at(tmp_path).store.set_aside(policy.path)
    assert trained(tmp_path, *settings).manifest.digest == policy.manifest.digest  # with no endpoint


@pytest.mark.slow
@pytest.mark.parametrize(("model", "inputs"), [(MODEL, "text"), ("HuggingFaceTB/SmolVLM-256M-Instruct", "image")])
def test_a_real_model_compares_clips_of_craftax(tmp_path, model, inputs):
    teacher = f"preferences={{teacher: model, budget: 1, model: {{model: {model}, inputs: {inputs}, moments: 2}}}}"
    try:
        policy = trained(tmp_path, ONE, "env.name=Craftax-Classic-Symbolic-v1", "ppo.total_steps=512", teacher)
        outcome = read_table(policy, "queries.parquet")["answer"].item()
    except CraftlineError as error:
        outcome = str(error)
    kept = [json.loads(path.read_text()) for path in tmp_path.glob("replies/*/*.json")]
    assert kept
    for entry in kept:
        assert sum(entry["probabilities"]) == pytest.approx(1)
        assert ("Clip A: The player" in entry["question"]) == (inputs == "text")
    is_tie = len({entry["probabilities"][0] for entry in kept}) == 1
    assert "(1 tied, 0 skipped)" in outcome if is_tie else outcome in ("left", "right")


@pytest.mark.slow
def test_a_learned_reward_takes_the_games_place_in_returns_and_exports(cli, tmp_path):
    rounds = "preferences={pretraining_steps: 256, round_steps: 256, pairs: 100, budget: 200, segment_steps: 3}"
    settings = (
        "returns={reward: pref_ppo/0, gamma: 0}",
        "ppo.total_steps=1024",
        rounds,
        "preferences.reward_model={width: 16, learning_rate: 1e-2}",
    )
    built = build(tmp_path, *settings, until="returns")
    episodes = list(open_trajectories(built["trajectories[0]"].path).episodes())
    learned, model = (
        read_table(built["returns[0]"], "returns.parquet")["return_to_go"],
        learned_reward(built["preference_policy[pref_ppo/0]"]),
    )
    np.testing.assert_allclose(
        learned, np.concatenate([model(episode.observations[:-1], episode.actions) for episode in episodes]), atol=1e-6
    )
    assert np.corrcoef(learned, np.concatenate([episode.rewards for episode in episodes]))[0, 1] > 0.8
    policy = built["preference_policy[pref_ppo/0]"]
    rounds = [read_tensors(policy, f"rounds/{n}.safetensors") for n in range(2)]
    labelled = [np.concatenate([tensors[part] for tensors in rounds]) for part in ("observations", "actions")]
    assert model(*labelled).mean() == pytest.approx(0, abs=1e-5)
    assert "preference_policy" in [ref.asset for ref in built["returns[0]"].manifest.inputs]

    discounted = (*settings, "returns.gamma=0.9")
    returns = build(tmp_path, *discounted, until="returns")["returns[0]"]
    for number, source in enumerate(([returns.path], [TOY, *(f"--set={setting}" for setting in discounted)])):
        assert cli("export", *source, "--format=parquet", f"--output=out{number}", "--home", tmp_path).status == 0
        steps = pl.read_parquet(f"out{number}/steps.parquet").head(len(learned))
        np.testing.assert_allclose(steps["reward"], learned, atol=1e-6)
        np.testing.assert_allclose(steps["return_to_go"], read_table(returns, RETURNS)["return_to_go"], atol=1e-5)
        assert json.loads(Path(f"out{number}/craftline.json").read_text())["reward"] == "pref_ppo/0"
    shown = cli("inspect", returns.path, "--json").json["finished_returns"]["mean"]
    totals = pl.read_parquet("out0/episodes.parquet").filter(pl.col("end") != "cut")["return"]
    assert shown == pytest.approx(totals.mean())


@pytest.mark.slow
@pytest.mark.parametrize("method", ["pref_ppo", "pebble"])
def test_on_pendulum_it_learns_from_comparisons_and_gets_worse_from_flipped_ones(tmp_path, method):
    short = "preferences={seeds: [0], evaluate_every: 1e6}", f"preferences.methods={method}"
    means = {}
    for teacher, steps, budget in (("oracle", 71680, 400), ("mistaken", 24576, 120)):  # it takes less to do harm
        built = build(
            tmp_path,
            *short,
            f"preferences={{teacher: {teacher}, mistake_rate: 1, budget: {budget}}}",
            f"ppo.total_steps={steps}",
            until="preference_evaluation",
            source="preferences-demo",
        )
        means[teacher], chance = (
            built[f"preference_evaluation[{arm}/0]"].manifest.summary["mean"] for arm in (method, "random")
        )
    assert means["mistaken"] < chance < -1000 < -400 < means["oracle"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("env", "methods", "sizes"),
    [
        ("quadruped_walk", "[ppo, sac, pref_ppo, pebble, direct_pref_ppo, direct_pebble]", (78, 12)),
        ("MetaWorld/Reach-v3", "pebble", (39, 4)),
    ],
)
@pytest.mark.needs("opengl")
def test_the_methods_run_briefly_on_mujoco(tmp_path, env, methods, sizes):
    settings = (f"env.name={env}", f"preferences={{methods: {methods}, budget: 4}}", "ppo.total_steps=512")
    built = build(tmp_path, *settings, source="preferences-smoke")
    card = load_policy(built["preference_policy[pebble/0]"].path).card
    assert (card.observation_size, card.action_count) == sizes
    assert all(arm["mean"] > 0 for arm in built["preferences_report"].read_json("summary.json")["arms"].values())


@pytest.mark.slow
@pytest.mark.needs("chromium")
def test_a_browser_answers_queries_and_the_next_round_trains_on_them(tmp_path):
    """The answers are scripted key presses. The run is killed in mid-round, which must lose none."""
    settings = [f"--set={setting}" for setting in (ONE, "preferences={teacher: person, budget: 8}")]
    run, prefer = (
        [CRAFTLINE, name, "preferences-smoke", "--home", tmp_path, *settings, "--json"] for name in ("run", "prefer")
    )
    keys, given = {"left": "ArrowLeft", "right": "ArrowRight", "equal": "ArrowUp", "skip": "ArrowDown"}, {}

    def press(answer):
        clips = page.locator("#clips:not([hidden])" + "".join(f':not([data-query="{name}"])' for name in given))
        name = clips.get_attribute("data-query", timeout=300_000)
        page.wait_for_function("document.getElementById('right').naturalWidth > 100")
        page.keyboard.press(keys[answer])
        given[name] = answer
        eventually((tmp_path / "preferences" / "answers" / name).exists)

    server, running = subprocess.Popen(prefer, stdout=subprocess.PIPE, text=True), subprocess.Popen(run)
    try:
        url = json.loads("".join(server.stdout.readline() for _ in range(3)))["url"]
        assert requests.post(url.rsplit("/", 2)[0] + "/guess/", json={"look": True}).status_code == 403
        with open_page() as page:
            page.goto(url)
            press("left")
            press("skip")
            running.kill()
            running.wait()
            running = subprocess.Popen(run)
            for answer in ("right", "equal", "left", "right", "right", "left"):
                press(answer)
        assert running.wait(300) == 0
    finally:
        for process in (server, running):
            process.kill()
            process.communicate()
    policy = trained(tmp_path, *(setting.removeprefix("--set=") for setting in settings))
    queries = read_table(policy, "queries.parquet")
    assert (sorted(queries["answer"]), set(queries["source"])) == (sorted(given.values()), {"person"})
    assert [record["labels"] for record in policy.read_json("rounds.json")] == [3, 7]

    said = iter(np.split(queries["answer"].to_numpy(), 2))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(ScriptedTeacher, "answer", lambda *_: next(said).tolist())
        twin = trained(tmp_path, ONE, "preferences.budget=8")
    for name, array in read_tensors(policy, "reward_model.safetensors").items():
        np.testing.assert_allclose(array, read_tensors(twin, "reward_model.safetensors")[name], atol=1e-5)
