"""Replies from any endpoint that speaks OpenAI's chat completions."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from resources.errors import BadInput, CraftlineError
from resources.models.chat_model import (
    TOP_TOKENS,
    Question,
    Reply,
    bare,
    object_schema,
    probabilities_of,
    user_messages,
)
from resources.models.json_client import JsonClient, RequestRefused
from resources.models.labeller import LabellerConfig

ROUTE = "/v1/chat/completions"


class OpenAiChatModel:
    def __init__(self, config: LabellerConfig) -> None:
        self._field = field = f"execution.{config.role}_url"
        if not config.connection.url:
            raise BadInput(f"The {config.role} is behind an endpoint. Set {field} to its address.", field=field)
        address = config.connection.url.rstrip("/").removesuffix("/v1")
        # Each role has a key of its own, so that no service sees another's.
        self._config = config
        self._client = JsonClient(address, config.connection, field, f"CRAFTLINE_{config.role.upper()}_KEY")
        # Nothing in the protocol says that a model reasons, so both are learned from its first replies.
        self._limit_key, self._reasons = "max_tokens", False
        self._gives_probabilities = True  # until it refuses to

    def reply(self, questions: Sequence[Question]) -> list[Reply]:
        return self._client.map(self._ask, questions)

    def _ask(self, question: Question) -> Reply:
        limit_key, has_room = self._limit_key, self._reasons
        limit = question.max_tokens + has_room * self._config.connection.thinking_tokens
        body = self._body(question) | {limit_key: limit}
        try:
            answer = self._client.post(ROUTE, body)
        except RequestRefused as refusal:
            # The old key comes first, since a server that knows only that one would ignore the new one in silence.
            if limit_key == "max_tokens" and limit_key in refusal.message:
                self._limit_key, self._reasons = "max_completion_tokens", True
                return self._ask(question)
            if "logprobs" in body and "logprobs" in refusal.message.lower():
                self._gives_probabilities = False
                return self._ask(question)
            if "temperature" in refusal.message:
                field = f"{self._config.section}.temperature"
                raise BadInput(f"{refusal.message} Most reasoning models need {field} to be 1.", field=field) from None
            raise
        try:
            [choice, *_] = answer["choices"]
            content, ending = choice["message"].get("content"), choice.get("finish_reason")
            text = (content or "") + ""
        except (LookupError, TypeError, ValueError, AttributeError):
            message = f"{self._client.url}{ROUTE} sent no chat reply. Check {self._field}."
            raise CraftlineError(message, field=self._field) from None
        tokens = len((question.text + text).encode(errors="replace"))  # the most it can be, if the server won't say
        with suppress(ValueError, LookupError, TypeError):
            tokens = max(int(answer["usage"]["total_tokens"]), 1)
        if question.choices:
            with suppress(ValueError, LookupError, TypeError):  # a server that ignores the schema answers in prose
                text = str(json.loads(text)["choice"])
        if ending == "length" and not _has_answered(text, question.choices):
            if has_room:
                raise CraftlineError(
                    f"{self._config.model} used {limit:,} tokens without reaching an answer. "
                    "Raise execution.thinking_tokens.",
                    field="execution.thinking_tokens",
                )
            self._reasons = True
            again = self._ask(question)
            return again._replace(tokens=tokens + again.tokens)
        if content is None:
            raise CraftlineError(
                f"{self._config.model} replied with no text, ending with {str(ending)[:40]}. Check {self._field}.",
                field=self._field,
            )
        return Reply(text, tokens, _probabilities(choice, question.choices) if "logprobs" in body else ())

    def _body(self, question: Question) -> dict[str, Any]:
        body: dict[str, Any] = {
            "model": self._config.model,
            "messages": user_messages(question.text, question.image),
            "temperature": self._config.temperature,
            "seed": question.seed,
        }
        if schema := _one_of(question.choices) if question.choices else question.schema:
            form = {"name": "choice", "strict": True, "schema": schema}
            body["response_format"] = {"type": "json_schema", "json_schema": form}
        if question.wants_probabilities and self._gives_probabilities:
            body |= {"logprobs": True, "top_logprobs": TOP_TOKENS}
        return body


def _probabilities(choice: dict[str, Any], choices: Sequence[str]) -> tuple[float, ...]:
    """At the last token that spells a choice, since any reasoning comes before the answer."""
    for written in reversed((choice.get("logprobs") or {}).get("content") or []):
        if bare(written["token"]) in choices:
            return probabilities_of(choices, ((own["token"], own["logprob"]) for own in written["top_logprobs"] or ()))
    return ()


def _has_answered(text: str, choices: Sequence[str]) -> bool:
    """A weak model may pad its JSON with white space for ever. That is its answer, and more room would not help."""
    is_padding = text.startswith("{") and text[-1].isspace()
    return text in choices or is_padding if choices else bool(text.strip())


def _one_of(choices: Sequence[str]) -> dict[str, Any]:
    return object_schema(choice={"type": "string", "enum": list(choices)})
