"""A reasoning model is not made to answer where it would think, and nothing that was made that way is reused."""

import json
import os
from types import SimpleNamespace

import pytest
import torch
import transformers

from assets.pinning import Pinned
from assets.planner.plan import make_plan
from ops.execution.settings import ExecutionSettings
from ops.llm.chat.backends import load_chat_model
from ops.llm.chat.settings import ChatSettings
from ops.llm.loading import unload_model
from pipeline import load_experiment
from resources.home.layout import Record
from resources.models import vllm_internals
from resources.models.chat_model import Question
from resources.models.revisions import ModelResolver
from tests.resources.models.tiny import tiny_model

TURN = "User: {{ messages[0].content }}\nModel: "
EMPTY_THOUGHT = "<think>\n\n</think>\n\n"
# Each template, with what follows `Model: ` where an answer must come at once.
TEMPLATES = {
    "plain": (TURN, ""),
    "off by default": (TURN + "{{ '<think>' if enable_thinking else '' }}", ""),
    "switch": (TURN + "{{ '<think>\n\n</think>\n\n' if enable_thinking is false else '' }}", EMPTY_THOUGHT),  # Qwen3
    "opens": (TURN + "{{ '<think>\n' }}", EMPTY_THOUGHT),  # DeepSeek-R1
}


@pytest.fixture(scope="module")
def models(tmp_path_factory, tokenizer):
    """Folders of one tiny Qwen3, by the name of each one's chat template."""
    folders = {}
    for name, (template, _) in TEMPLATES.items():
        folder = tmp_path_factory.mktemp("model")
        tiny_model(folder, "qwen3", tokenizer=tokenizer, num_key_value_heads=1, initializer_range=0.5, eos_token_id=2)
        (folder / "chat_template.jinja").write_text(template)
        folders[name] = folder
    return folders


def chat_model(folder, **keys):
    settings = ChatSettings(model=str(folder), temperature=0, **keys)
    return load_chat_model("teacher", settings, {}, ExecutionSettings(device="cpu"), fixed_prefix="Which")


@pytest.mark.parametrize("name", TEMPLATES)
def test_a_choice_is_read_after_the_thought(models, tokenizer, name):
    [reply] = chat_model(models[name]).reply([Question("Which clip?", 0, 4, ("A", "B"), wants_probabilities=True)])

    inputs = tokenizer(f"User: Which clip?\nModel: {TEMPLATES[name][1]}", return_tensors="pt")
    with torch.no_grad():
        scores = transformers.AutoModelForCausalLM.from_pretrained(models[name])(**inputs).logits[0, -1]
    expected = scores[tokenizer.convert_tokens_to_ids(["A", "B"])].softmax(0).tolist()
    assert reply.probabilities == pytest.approx(expected, abs=1e-4)


def test_a_thought_that_the_template_opened_is_not_taken_for_the_reply(models, tokenizer):
    [reply] = chat_model(models["opens"]).reply([Question("Which way?", 0, 5)])

    inputs = tokenizer(f"User: Which way?\nModel: {EMPTY_THOUGHT}", return_tensors="pt")
    tokens = transformers.AutoModelForCausalLM.from_pretrained(models["opens"]).generate(**inputs, max_new_tokens=5)
    assert reply.text == tokenizer.decode(tokens[0, -5:])


@pytest.fixture
def scripted_vllm(monkeypatch, tokenizer):
    """Stands in for vLLM. Its model answers at once after an empty thought, and else thinks for 10 tokens first."""

    def complete(engine_input, sampling):
        if tokenizer.decode(engine_input["prompt_token_ids"]).endswith(EMPTY_THOUGHT):
            text, finish_reason = "At once.", "stop"
        elif sampling["max_tokens"] < 12:
            text, finish_reason = ("<think>Hm" if sampling["max_tokens"] < 10 else "<think>Hm.</think>Aft"), "length"
        else:
            text, finish_reason = "<think>Hm.</think>After thought.", "stop"
        completion = SimpleNamespace(text=text, finish_reason=finish_reason, token_ids=[0], logprobs=None)
        return SimpleNamespace(outputs=[completion])

    engine = SimpleNamespace(generate=lambda inputs, sampling, **_: list(map(complete, inputs, sampling)))
    monkeypatch.setattr("os.environ", dict(os.environ))  # the back end sets vLLM's variables
    monkeypatch.setattr("resources.models.vllm_labeller.VllmLabeller._start_engine", lambda *_: engine)
    monkeypatch.setattr(vllm_internals, "import_vllm", lambda _: SimpleNamespace(SamplingParams=dict))
    monkeypatch.setattr(vllm_internals, "structured_outputs", dict)
    monkeypatch.setattr(vllm_internals, "max_tokens", lambda _: 1000)
    monkeypatch.setattr(vllm_internals, "shut_down", lambda _: None)
    yield
    unload_model()


def test_only_a_free_reply_with_room_for_its_answer_keeps_its_thought(models, scripted_vllm):
    questions = [
        Question("Which?", 0, 20, ("A", "B")),
        Question("Which?", 0, 20),
        Question("Which?", 0, 20, schema={"type": "object"}),
        Question("Which?", 0, 5),
        Question("Which?", 0, 11),
    ]
    replies = chat_model(models["switch"], backend="vllm").reply(questions)
    assert [reply.text for reply in replies] == ["At once.", "<think>Hm.</think>After thought.", *["At once."] * 3]
    assert replies[3].tokens > replies[0].tokens  # the lost thought counts too


def test_the_setting_turns_thinking_off(models, scripted_vllm):
    [reply] = chat_model(models["switch"], backend="vllm", thinking=False).reply([Question("Which?", 0, 20)])
    assert reply.text == "At once."


@pytest.mark.parametrize(
    ("name", "player", "writer"),
    [("plain", None, None), ("off by default", None, None), ("switch", True, None), ("opens", True, True)],
)
def test_only_what_thinking_may_have_spoilt_gets_a_new_identity(models, tmp_path, name, player, writer):
    experiment = load_experiment("smoke", [f"player.model={models[name]}", f"labeller.writer.model={models[name]}"])
    pinned = Pinned(experiment, ModelResolver(Record(tmp_path / "models.json"), online=False))
    assert pinned.player.identity().get("thinking", "as before") == (player or "as before")
    assert pinned.writer.identity().get("thinking", "as before") == (writer or "as before")


@pytest.mark.parametrize(
    ("preset", "section", "settings"),
    [
        (
            "smoke",
            "player",
            ["player.enabled=true", "player.constrained=true", "dataset.labelled=false", "awr.arms=[bc]"],
        ),
        ("preferences-demo", "preferences.model", ["preferences={teacher: model, model: {inputs: image}}"]),
        ("skills-smoke", "skills.writer", ["skills.proposals=1"]),
    ],
)
def test_each_role_has_its_thinking_in_a_fingerprint(models, tmp_path, preset, section, settings):
    experiment = load_experiment(preset, [*settings, f"{section}.model={models['switch']}"])
    plan = make_plan(experiment, ModelResolver(Record(tmp_path / "models.json"), online=False))
    assert any('"thinking"' in json.dumps(step.recipe.identity()) for step in plan.steps.values())
