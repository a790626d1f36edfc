import json
import math

import pytest

from ops.execution.settings import ExecutionSettings
from ops.llm.chat.backends import CachedChatModel
from ops.llm.chat.settings import ChatSettings
from resources.errors import CraftlineError
from resources.files import sha256_of_json, write_json
from resources.models.chat_model import Question, Reply
from tests.chat import chat_endpoint

QUESTION = Question("Which?", 0, 16, ("A", "B"))
CUT_OFF = {"message": {"content": None}, "finish_reason": "length"}


def teacher(server, folder, **keys):
    settings = ChatSettings(backend="openai", model="thinker", **keys)
    execution = ExecutionSettings(teacher_url=server.url)
    return CachedChatModel("teacher", settings, {}, execution, folder)


def thinker(body):
    return '{"choice": "B"}' if body.get("max_tokens", body.get("max_completion_tokens")) > 2000 else CUT_OFF


def strict_thinker(body):
    if "max_tokens" in body:
        return {"error": {"message": "'max_tokens' is not supported. Use 'max_completion_tokens'."}}
    return thinker(body)


@pytest.mark.parametrize("answer", [thinker, strict_thinker])
def test_a_reasoning_model_is_given_room_and_the_limit_under_its_own_name(tmp_path, answer):
    with chat_endpoint(answer) as server:
        chat = teacher(server, tmp_path)
        assert [chat.ask([QUESTION._replace(seed=seed)])[0].text for seed in range(3)] == ["B"] * 3
    assert len(server.asked) == 1 + 3


@pytest.mark.slow
@pytest.mark.parametrize(
    ("answer", "field"),
    [
        (CUT_OFF, "execution.thinking_tokens"),
        ({"message": {"content": '{"cho'}, "finish_reason": "length"}, "execution.thinking_tokens"),
        ({"message": {"content": None}, "finish_reason": "content_filter"}, "execution.teacher_url"),
        ({"error": {"message": "'temperature' does not support 0."}}, "preferences.model.temperature"),
    ],
)
def test_a_reply_without_an_answer_is_an_error_and_is_not_kept(tmp_path, answer, field):
    with chat_endpoint(lambda _: answer) as server, pytest.raises(CraftlineError) as raised:
        teacher(server, tmp_path).ask([QUESTION])
    assert (raised.value.field, list(tmp_path.rglob("*.json"))) == (field, [])


def test_an_empty_reply_in_the_book_is_asked_for_again(tmp_path):
    with chat_endpoint(lambda _: "A") as server:
        chat = teacher(server, tmp_path)
        chat.store.put(QUESTION, Reply("", 16))
        assert chat.ask([QUESTION])[0].text == "A"


def with_logprobs(*places):
    content = [
        {"token": next(iter(top)), "top_logprobs": [{"token": t, "logprob": math.log(p)} for t, p in top.items()]}
        for top in places
    ]
    return {"message": {"content": '{"choice": "A"}'}, "logprobs": {"content": content}}


def without_logprobs(body):
    return {"error": {"message": "'logprobs' is not supported with this model."}} if "logprobs" in body else "A"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("answer", "expected", "requests"),
    [
        (lambda _: with_logprobs({"B": 1}, {'"A': 0.5, "B": 0.2, " A": 0.1, "C": 0.2}, {'"}': 1}), (0.75, 0.25), 2),
        (lambda _: {"message": {"content": "A"}, "logprobs": None}, (), 2),
        (without_logprobs, (), 3),
    ],
)
def test_probabilities_are_read_at_the_answer_where_an_endpoint_gives_them(tmp_path, answer, expected, requests):
    with chat_endpoint(answer) as server:
        chat = teacher(server, tmp_path)
        replies = [chat.ask([QUESTION._replace(seed=seed, wants_probabilities=True)])[0] for seed in range(2)]
    assert [(reply.text, reply.probabilities) for reply in replies] == [("A", pytest.approx(expected))] * 2
    assert (len(server.asked), server.asked[0]["top_logprobs"]) == (requests, 20)


def test_a_403_for_log_probabilities_only_drops_them_and_any_other_is_quoted(tmp_path):
    def answer(body):
        return {"error": "You are not allowed to request logprobs.", "status": 403} if "logprobs" in body else "A"

    with chat_endpoint(answer) as server:
        assert teacher(server, tmp_path).ask([QUESTION._replace(wants_probabilities=True)])[0].text == "A"
        server.answer = lambda _: {"error": "Your region is not served.", "status": 403}
        with pytest.raises(CraftlineError, match="Your region is not served"):
            teacher(server, tmp_path).ask([QUESTION])


OPEN_QUESTION = Question("What next?", 0, 16)
THOUGHT = "Okay, so there is a tree to the left, and I could"


def cut_off(text, **message):
    return {"message": {"content": text, **message}, "finish_reason": "length"}


@pytest.mark.parametrize(
    ("opening", "short_reply"),
    [
        ("<think>", cut_off(f"<think>{THOUGHT}")),
        ("", cut_off(THOUGHT)),
        ("<think>", cut_off(f"<think>{THOUGHT}</think>Go")),
        ("<think>", cut_off("Go", reasoning=THOUGHT)),
    ],
    ids=["in its thought", "with no opening tag", "just after its thought", "after a thought that is set apart"],
)
def test_a_reply_whose_thought_took_its_tokens_is_no_answer(tmp_path, opening, short_reply):
    whole = f"{opening}{THOUGHT}</think>Go left."
    with chat_endpoint(lambda body: whole if body["max_tokens"] > 16 else short_reply) as server:
        assert teacher(server, tmp_path).ask([OPEN_QUESTION])[0].text == whole


@pytest.mark.parametrize("opening", ["<think>", ""])
def test_a_thought_that_never_ends_is_an_error_and_is_not_kept(tmp_path, opening):
    def answer(body):
        is_ours = body["messages"][0]["content"] == OPEN_QUESTION.text
        return cut_off(opening + THOUGHT) if is_ours else f"{opening}Easy.</think>OK"

    with chat_endpoint(answer) as server, pytest.raises(CraftlineError) as raised:
        teacher(server, tmp_path).ask([OPEN_QUESTION])
    assert (raised.value.field, list(tmp_path.rglob("*.json"))) == ("execution.thinking_tokens", [])


@pytest.mark.parametrize("to_a_short_question", ["OK", {"error": "max_tokens is more than the context."}])
def test_a_wordy_model_that_does_not_think_keeps_its_limit_and_its_stored_replies(tmp_path, to_a_short_question):
    questions = [OPEN_QUESTION._replace(seed=seed) for seed in range(3)]
    with chat_endpoint(lambda body: cut_off(THOUGHT) if body["max_tokens"] == 16 else to_a_short_question) as server:
        for _ in range(2):
            assert [reply.text for reply in teacher(server, tmp_path).ask(questions)] == [THOUGHT] * 3
    assert len(server.asked) == 3 + 1


@pytest.mark.parametrize(
    ("stored", "is_kept"),
    [
        (f"<think>{THOUGHT}", False),
        (THOUGHT, False),
        (f"{THOUGHT} chop it.", True),
        (f"{THOUGHT}</think>left", True),
        ("left", True),
    ],
)
def test_an_older_stored_reply_that_may_be_a_cut_off_thought_is_asked_for_again(tmp_path, stored, is_kept):
    checksum = sha256_of_json([OPEN_QUESTION.key, stored, 100])
    with chat_endpoint(lambda _: "Go left.") as server:
        chat = teacher(server, tmp_path)
        write_json(
            chat.store.folder / f"{OPEN_QUESTION.key}.json", {"reply": stored, "tokens": 100, "checksum": checksum}
        )
        assert chat.ask([OPEN_QUESTION])[0].text == (stored if is_kept else "Go left.")


def test_thinking_is_turned_off_for_a_constrained_reply_and_for_no_other(tmp_path):
    questions = [QUESTION, OPEN_QUESTION._replace(schema={"type": "object"}), OPEN_QUESTION]
    with chat_endpoint(lambda body: json.dumps(body.get("chat_template_kwargs"))) as server:
        switches = [json.loads(reply.text) for reply in teacher(server, tmp_path).ask(questions)]
    assert switches == [{"enable_thinking": False}, {"enable_thinking": False}, None]


def test_the_setting_turns_thinking_off_for_every_reply(tmp_path):
    with chat_endpoint(lambda _: "Go left.") as server:
        teacher(server, tmp_path, thinking=False).ask([OPEN_QUESTION])
    assert server.asked[0]["chat_template_kwargs"] == {"enable_thinking": False}


@pytest.mark.parametrize(("complaint", "refusals"), [("Unknown parameter: '{}'.", 2), ("Bad request.", 1)])
def test_a_service_that_takes_only_openais_parameters_is_soon_sent_no_other(tmp_path, complaint, refusals):
    def answer(body):
        unknown = set(body) - {"model", "messages", "temperature", "seed", "response_format", "max_tokens"}
        return {"error": complaint.format(min(unknown))} if unknown else "A"

    with chat_endpoint(answer) as server:
        chat = teacher(server, tmp_path)
        assert [chat.ask([QUESTION._replace(seed=seed)])[0].text for seed in range(3)] == ["A"] * 3
    assert len(server.asked) == refusals + 3


def test_an_answer_that_the_server_forced_into_a_thought_is_refused(tmp_path):
    def answer_with(**message):
        choice = {"message": {"content": '{"choice": "A"}', **message}}
        return lambda _: {"choices": [choice], "prompt_text": "Which?\nassistant\n<think>\n"}

    with chat_endpoint(answer_with()) as server:
        with pytest.raises(CraftlineError, match="--reasoning-parser"):
            teacher(server, tmp_path).ask([QUESTION])
        server.answer = answer_with(reasoning=THOUGHT)
        assert teacher(server, tmp_path).ask([QUESTION])[0].text == "A"
