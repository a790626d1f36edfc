import itertools
import json
import re

import numpy as np
import pytest

from ops.data.views import ShardView
from ops.execution.settings import ExecutionSettings
from ops.llm.chat.backends import load_chat_model
from ops.llm.player.examples import read_examples
from ops.llm.player.language_agent import Prompter
from ops.llm.player.settings import Example, PlayerSettings, PlayerSpec
from pipeline import BadInput, CraftlineError, open_trajectories
from resources.models.chat_model import Question
from resources.store.label_cache import LabelCache
from resources.store.tables import read_table
from tests.chat import chat_endpoint
from tests.helpers import TOY, build

STUDY = ("dataset={played_by: player, labelled: false, shards: 1}", "awr={arms: [bc], seeds: [0]}")
OLD_LINE = {
    "step": 3,
    "reasoning": "Wood {{ first }}.",
    "action_id": 2,
    "action_name": "2",
    "before_state_raw": "Every tile",
    "before_state_filtered": "A tree",
    "after_state_raw": "",
    "after_state_filtered": "",
}


def read_the_sign(body):
    sign = re.findall(r"Sign (\d)", body["messages"][0]["content"])[-1]
    return json.dumps({"choice": sign}) if "response_format" in body else f"<b>I see a sign.</b>\nAction: {sign}"


@pytest.fixture
def endpoint():
    with chat_endpoint(read_the_sign) as server:
        server.settings = (*STUDY, "player.backend=openai", f"execution.player_url={server.url}")
        yield server


@pytest.mark.slow
@pytest.mark.parametrize("constrained", [False, True])
def test_its_episodes_are_trajectories_with_its_reasoning_and_it_is_in_the_report(endpoint, cli, tmp_path, constrained):
    settings = (*endpoint.settings, f"player.constrained={constrained}")
    reply = cli("run", TOY, "--json", *(f"--set={setting}" for setting in settings))
    assert reply.status == 0, reply.err
    built = build(tmp_path / ".craftline", *settings)
    assert "ppo_policy" not in built

    shard, texts = (
        open_trajectories(built["trajectories[0]"].path),
        read_table(built["trajectories[0]"], "texts.parquet"),
    )
    assert (shard.rewards[:] == 1).all()
    assert np.isnan(shard.log_probs[:]).all()
    assert texts["text_generated"].to_list() == [
        f"<b>I see a sign.</b>\nAction: {action}"
        if not constrained
        else f"<b>I see a sign.</b>\nAction: {action}\nAction: {action}"
        for action in shard.actions[:]
    ]
    llm = built["report"].read_json("summary.json")["references"]["llm"]
    assert (llm["mean"], llm["illegal_replies"]) == (llm["mean_length"], 0)
    assert cli("inspect", built["trajectories[0]"].path).status == 0


def test_its_replies_stay_in_view_when_its_shards_are_labelled(endpoint, tmp_path):
    built = build(tmp_path, *endpoint.settings, "dataset.labelled=true", until="hidden_states")
    assert next(ShardView.of(built.values()).episodes()).generated[0].startswith("<b>I see a sign.")


@pytest.mark.slow
def test_replies_that_name_no_action_are_counted(endpoint, tmp_path):
    endpoint.answer = lambda body: read_the_sign(body).replace("Action: 2", "Action: fly")
    built = build(tmp_path, *endpoint.settings)
    shard = open_trajectories(built["trajectories[0]"].path)
    assert built["trajectories[0]"].manifest.summary["illegal_replies"] == (shard.rewards[:] == 0).sum() > 0
    llm = built["report"].read_json("summary.json")["references"]["llm"]
    assert llm["illegal_replies"] == round(llm["episodes"] * (llm["mean_length"] - llm["mean"])) > 0
    assert re.search(
        rf"{llm['illegal_replies']} of its\s+{llm['replies']} replies",
        built["report"].read_bytes("index.html").decode(),
    )


def test_an_endpoint_that_fails_is_an_error_not_a_noop(endpoint, tmp_path):
    endpoint.answer = lambda body: 7
    with pytest.raises(CraftlineError, match="no chat reply"):
        build(tmp_path, *endpoint.settings)


def test_an_interrupted_shard_asks_nothing_twice(endpoint, tmp_path):
    settings = (*endpoint.settings, "execution.label_cache_gb=1")
    endpoint.answer = lambda body: 7 if len(endpoint.asked) > 100 else read_the_sign(body)
    with pytest.raises(CraftlineError):
        build(tmp_path, *settings, until="trajectories")
    endpoint.answer = read_the_sign
    build(tmp_path, *settings, until="trajectories")
    assert 203 < len(endpoint.asked) <= 203 + 4  # the batch that failed


def test_a_cached_thought_that_was_cut_off_is_asked_for_again(endpoint, tmp_path, monkeypatch):
    entries = itertools.cycle(["<think>The sign says", "Okay, so the sign says " * 30])  # as older versions kept them
    monkeypatch.setattr(LabelCache, "get", lambda *_: json.dumps(next(entries)).encode())
    built = build(tmp_path, *endpoint.settings, "execution.label_cache_gb=1", until="trajectories")
    assert built["trajectories[0]"].manifest.summary["illegal_replies"] == 0


def test_a_harnessed_prompt_has_the_examples_and_only_its_own_episodes_steps(endpoint, tmp_path):
    examples = tmp_path / "examples.jsonl"
    examples.write_text(json.dumps(OLD_LINE))
    built = build(
        tmp_path,
        *endpoint.settings,
        f"player={{form: harnessed, history: 2, examples: [{examples}]}}",
        until="trajectories",
    )
    for prompt in read_table(built["trajectories[0]"], "texts.parquet")["text_obs"]:
        assert "A tree\nReasoning: Wood {{ first }}.\nAction: 2" in prompt
        *earlier, now = map(int, re.findall(r"at step (\d+)", prompt))
        assert earlier == list(range(max(now - 2, 0), now))
        assert prompt.count("for a reward of 1.") == len(earlier)


@pytest.mark.parametrize("line", ["{", "[]", json.dumps(OLD_LINE | {"action_name": 5}), '{"action_name": "do"}'])
def test_a_bad_example_is_refused_with_its_line(tmp_path, line):
    path = tmp_path / "examples.jsonl"
    path.write_text(f"{json.dumps(OLD_LINE)}\n\n{line}\n")
    with pytest.raises(BadInput, match=r"examples\.jsonl, line 3"):
        read_examples(path, "full")


def spec_with(**changes):
    return PlayerSpec.part_of(PlayerSettings(), **changes)


def test_an_example_from_another_game_is_refused():
    with pytest.raises(BadInput, match="apply_gradients"):
        Prompter(spec_with(examples=[Example(scene="", action="apply_gradients", note="")]), ("noop", "do"))


@pytest.mark.parametrize(
    ("reply", "action"),
    [
        ("do", "do"),
        ("Trees are near.\n**Action:** Place Table.", "place_table"),
        ("Action: left\nNo, wait.\nACTION: `do` (to chop)", "do"),
        ("Action:\nleft", "left"),
        ("Best action: gather wood.\nleft", "left"),
        ("<think>Action: do</think>left", "left"),
        ("<think>Maybe\nAction: left", None),
        ("Action: do not sleep", None),
        ("What should I do", None),
        ("Action: place", None),
        ("Action: fly left", None),
        ("", None),
    ],
)
def test_a_reply_must_name_its_action(reply, action):
    names = ("noop", "left", "do", "place_table")
    assert Prompter(spec_with(), names).named_action(reply) == (action and names.index(action))


@pytest.mark.slow
def test_a_real_model_keeps_to_its_choices_and_replies_alike_alone_and_in_a_batch_after_a_cached_prefix():
    prefix, choices = "You answer questions, as briefly as you can.\n\n", ("make_wood_sword", "make_wood_pickaxe", "up")
    texts = ("What is the capital of France?", "Name a colour that a ripe banana usually has, please.")
    questions = [
        Question(prefix + text, seed, 8, allowed) for seed, text in enumerate(texts) for allowed in ((), choices)
    ]
    together = load_chat_model(
        "player", spec_with(temperature=0.3), {}, ExecutionSettings(), fixed_prefix=prefix
    ).reply(questions)
    plain = load_chat_model("player", spec_with(temperature=0.3), {}, ExecutionSettings(), fixed_prefix="Never. ")
    assert together == [plain.reply([question])[0] for question in questions]
    assert "Paris" in together[0].text
    assert {reply.text for reply in together[1::2]} <= set(choices)
    assert 8 < together[0].tokens < len(questions[0].text)
