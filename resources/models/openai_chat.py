"""The `openai` back end gets replies from any endpoint that speaks OpenAI's chat completions."""

import json
import threading
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from resources.errors import BadInput, CraftlineError
from resources.models import spending
from resources.models.chat_model import (
    TOP_TOKENS,
    Question,
    Reply,
    choice_probabilities,
    object_schema,
    strip_markup,
    user_messages,
)
from resources.models.json_client import OpenAiEndpoint, RequestRefused
from resources.models.labeller import LabellerConfig
from resources.models.thinking import NO_THINKING, THOUGHT_END, THOUGHT_START, answer_in, opens_a_thought

# These are vLLM's. The first is a switch for the chat template, and the second shows whether the template obeyed it.
_EXTENSIONS = {"chat_template_kwargs": NO_THINKING, "return_prompt_text": True}

_BAD_REQUEST_STATUSES = (400, 422)
_PROBE_TOKENS = 2048


class _Completion(NamedTuple):
    """A `_Completion` is what is read from the endpoint's response to one question."""

    text: str  # for a question with choices, it has been taken out of its JSON
    has_content: bool
    shows_thought: bool  # in its text, or set apart by the server
    rendered_prompt: str  # in its chat template; empty if the endpoint didn't give it
    finish_reason: Any
    tokens: int  # read and written
    logprobs: Any  # in OpenAI's form, if the endpoint gave them


class OpenAiChatModel:
    """An `OpenAiChatModel` asks the endpoint at `execution.ROLE_url`, with the key in `CRAFTLINE_ROLE_KEY`.

    ROLE is what the model is used as: player, writer or teacher.

    Nothing in the protocol says what a model takes, or whether it reasons. So that is learned from its first replies,
    and a question is then asked again.
    """

    def __init__(self, config: LabellerConfig) -> None:
        self._config = config
        self._field = f"execution.{config.role}_url"
        if not config.connection.url:
            raise BadInput(
                f"The {config.role} is behind an endpoint. Set {self._field} to its address.", field=self._field
            )

        key_variable = f"CRAFTLINE_{config.role.upper()}_KEY"  # one for each role, so that no service sees another's
        self._endpoint = OpenAiEndpoint(
            config.connection.url, "/chat/completions", config.connection, self._field, key_variable
        )

        # The old name comes first, since a server that knows only that one would ignore the new one in silence.
        self._limit_parameter = "max_tokens"
        self._is_reasoning_model = False
        self._refused_parameters: set[str] = set()
        self._has_unseen_tag: bool | None = None  # until that is asked
        self._probing = threading.Lock()

    def reply(self, questions: Sequence[Question]) -> list[Reply]:
        """Return the endpoint's reply to each question, with several requests in flight."""
        return self._endpoint.client.map(self._ask, questions)

    def _ask(self, question: Question, *, is_plain: bool = False) -> Reply:
        """Return the reply to one question. A plain request has no parameter that OpenAI's own service lacks."""
        # Other threads may learn more of the model meanwhile, so this request keeps to what is known now.
        limit_parameter = self._limit_parameter
        has_room_to_think = self._is_reasoning_model
        token_limit = question.max_tokens
        if has_room_to_think:
            token_limit += self._config.connection.thinking_tokens
        extensions = {} if is_plain else self._extensions(question)
        body = self._request_body(question) | extensions | {limit_parameter: token_limit}

        try:
            completion = self._complete(question, body)
        except RequestRefused as refusal:
            if self._learn_from_refusal(refusal, body):
                return self._ask(question, is_plain=is_plain)
            if extensions and refusal.status in _BAD_REQUEST_STATUSES:  # not every service names what it doesn't know
                return self._ask(question, is_plain=True)
            raise
        if is_plain:
            self._refused_parameters.update(_EXTENSIONS)

        if completion.finish_reason == "length" and self._needs_more_room(question, completion, has_room_to_think):
            if has_room_to_think:
                raise CraftlineError(
                    f"{self._config.model} used {token_limit:,} tokens without reaching an answer. "
                    "Raise execution.thinking_tokens.",
                    field="execution.thinking_tokens",
                )
            self._is_reasoning_model = True
            second_reply = self._ask(question)
            return second_reply._replace(tokens=completion.tokens + second_reply.tokens)

        self._require_answer(question, completion)
        probabilities = _probabilities(completion.logprobs, question.choices) if "logprobs" in body else ()
        return Reply(completion.text, completion.tokens, probabilities)

    def _complete(self, question: Question, body: dict[str, Any]) -> _Completion:
        """Send one request, and count its tokens."""
        spending.require_room()
        completion = self._parse_response(self._endpoint.post(body), question)
        spending.charge(completion.tokens)
        return completion

    def _needs_more_room(self, question: Question, completion: _Completion, has_room_to_think: bool) -> bool:
        """Say whether a reply that ran out of tokens lost its answer, or part of it, to the model's thinking."""
        if not _has_answered(completion.text, question.choices):
            return True
        if completion.shows_thought:
            return not has_room_to_think
        return not question.is_constrained and self._opens_thoughts_unseen()

    def _opens_thoughts_unseen(self) -> bool:
        """Say whether the server's chat template opens a thought, which then comes as text with no opening tag.

        Such a thought, once cut off, looks like any long reply. So one question is asked that is soon answered.
        """
        with self._probing:
            if self._has_unseen_tag is None:
                question = Question("Reply with the word OK.", seed=0, max_tokens=_PROBE_TOKENS)
                body = self._request_body(question) | self._extensions(question)
                try:
                    text = self._complete(question, body | {self._limit_parameter: _PROBE_TOKENS}).text
                except RequestRefused as refusal:
                    if refusal.status not in _BAD_REQUEST_STATUSES:
                        raise
                    text = ""  # its context is too short for that limit, as no reasoning model's is
                self._has_unseen_tag = THOUGHT_END in text and THOUGHT_START not in text
            return self._has_unseen_tag

    def _require_answer(self, question: Question, completion: _Completion) -> None:
        model = self._config.model
        if not completion.has_content:
            raise CraftlineError(
                f"{model} replied with no text, ending with {str(completion.finish_reason)[:40]}. Check {self._field}.",
                field=self._field,
            )
        if question.is_constrained and opens_a_thought(completion.rendered_prompt) and not completion.shows_thought:
            raise BadInput(
                f"{model} always thinks first, and the server at {self._field} forced its answer into that thought. "
                "Start `vllm serve` with the model's `--reasoning-parser`.",
                field=self._field,
            )

    def _request_body(self, question: Question) -> dict[str, Any]:
        body: dict[str, Any] = {
            "model": self._config.model,
            "messages": user_messages(question.text, question.image),
            "temperature": self._config.temperature,
            "seed": question.seed,
        }

        schema = question.schema
        if question.choices:
            schema = object_schema(choice={"type": "string", "enum": list(question.choices)})
        if schema:
            json_schema = {"name": "choice", "strict": True, "schema": schema}
            body["response_format"] = {"type": "json_schema", "json_schema": json_schema}

        if question.wants_probabilities and "logprobs" not in self._refused_parameters:
            body |= {"logprobs": True, "top_logprobs": TOP_TOKENS}
        return body

    def _extensions(self, question: Question) -> dict[str, Any]:
        """Return the parameters that turn thinking off where a reply must have none, if the endpoint takes them."""
        if self._config.may_think and not question.is_constrained:
            return {}
        return {name: value for name, value in _EXTENSIONS.items() if name not in self._refused_parameters}

    def _learn_from_refusal(self, refusal: RequestRefused, body: dict[str, Any]) -> bool:
        """Stop sending a parameter that the endpoint has refused, and say whether asking again may now work."""
        if "max_tokens" in body and "max_tokens" in refusal.message:
            self._limit_parameter = "max_completion_tokens"
            self._is_reasoning_model = True
            return True

        named = {name for name in ("logprobs", *_EXTENSIONS) if name in body and name in refusal.message.lower()}
        if named:
            self._refused_parameters.update(named)
            return True

        if "temperature" in refusal.message:  # it shapes the replies, so only the user may change it
            field = f"{self._config.section}.temperature"
            raise BadInput(f"{refusal.message} Most reasoning models need {field} to be 1.", field=field) from None
        return False

    def _parse_response(self, response: Any, question: Question) -> _Completion:
        try:
            [choice, *_] = response["choices"]
            content = choice["message"].get("content")
            finish_reason = choice.get("finish_reason")
            text = content or ""
            if not isinstance(text, str):
                raise TypeError("the content is no text")
        except (LookupError, TypeError, ValueError, AttributeError):
            message = f"{self._endpoint.address} sent no chat reply. Check {self._field}."
            raise CraftlineError(message, field=self._field) from None

        try:
            tokens = max(int(response["usage"]["total_tokens"]), 1)
        except (ValueError, LookupError, TypeError):  # the server won't say, so take the most that it can be
            tokens = len((question.text + text).encode(errors="replace"))

        shows_thought = THOUGHT_END in text or _has_separate_thought(response)
        if question.choices:
            if THOUGHT_START in text or THOUGHT_END in text:
                text = answer_in(text)
            with suppress(ValueError, LookupError, TypeError):  # a server that ignores the schema answers in prose
                text = str(json.loads(text)["choice"])
        return _Completion(
            text=text,
            has_content=content is not None,
            shows_thought=shows_thought,
            rendered_prompt=str(response.get("prompt_text") or ""),
            finish_reason=finish_reason,
            tokens=tokens,
            logprobs=choice.get("logprobs"),
        )


def _has_separate_thought(response: Any) -> bool:
    """Say whether the server has kept a thought out of a reply's text. Each has its own way to tell."""
    message = response["choices"][0]["message"]
    if message.get("reasoning") or message.get("reasoning_content"):
        return True
    with suppress(LookupError, TypeError):
        return response["usage"]["completion_tokens_details"]["reasoning_tokens"] > 0
    return False


def _probabilities(logprobs: Any, choices: Sequence[str]) -> tuple[float, ...]:
    """Return each choice's probability at the last token that spells one, since any reasoning comes before that."""
    written_tokens = (logprobs or {}).get("content") or []
    for written in reversed(written_tokens):
        if strip_markup(written["token"]) in choices:
            alternatives = written["top_logprobs"] or ()
            top_tokens = [(alternative["token"], alternative["logprob"]) for alternative in alternatives]
            return choice_probabilities(choices, top_tokens)
    return ()


def _has_answered(text: str, choices: Sequence[str]) -> bool:
    """Say whether a reply that ran out of tokens holds the model's answer all the same."""
    if not choices:
        return bool(answer_in(text))
    # A weak model may pad its JSON with white space for ever. That is its answer, and more room would not help.
    is_padding = text.startswith("{") and text[-1].isspace()
    return text in choices or is_padding
