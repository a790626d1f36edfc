import math

import pytest

from ops.execution.settings import ExecutionSettings
from ops.llm.chat.backends import CachedChatModel
from ops.llm.chat.settings import ChatSettings
from resources.errors import CraftlineError
from resources.models.chat_model import Question, Reply
from tests.chat import chat_endpoint

QUESTION = Question("Which?", 0, 16, ("A", "B"))
CUT_OFF = {"message": {"content": None}, "finish_reason": "length"}


def teacher(server, folder):
    settings, execution = ChatSettings(backend="openai", model="thinker"), ExecutionSettings(teacher_url=server.url)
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
