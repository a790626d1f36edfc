"""The `openai` back end gets replies from any endpoint that speaks OpenAI's chat completions."""

import json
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


class _Completion(NamedTuple):
    """A `_Completion` is what is read from the endpoint's response to one question."""

    text: str  # for a question with choices, it has been taken out of its JSON
    has_content: bool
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
        self._gives_logprobs = True  # until it refuses to

    def reply(self, questions: Sequence[Question]) -> list[Reply]:
        """Return the endpoint's reply to each question, with several requests in flight."""
        return self._endpoint.client.map(self._ask, questions)

    def _ask(self, question: Question) -> Reply:
        # Other threads may learn more of the model meanwhile, so this request keeps to what is known now.
        limit_parameter = self._limit_parameter
        has_room_to_think = self._is_reasoning_model
        token_limit = question.max_tokens
        if has_room_to_think:
            token_limit += self._config.connection.thinking_tokens
        body = self._request_body(question) | {limit_parameter: token_limit}

        spending.require_room()
        try:
            response = self._endpoint.post(body)
        except RequestRefused as refusal:
            if not self._learn_from_refusal(refusal, body):
                raise
            return self._ask(question)

        completion = self._parse_response(response, question)
        spending.charge(completion.tokens)
        if completion.finish_reason == "length" and not _has_answered(completion.text, question.choices):
            if has_room_to_think:
                raise CraftlineError(
                    f"{self._config.model} used {token_limit:,} tokens without reaching an answer. "
                    "Raise execution.thinking_tokens.",
                    field="execution.thinking_tokens",
                )
            self._is_reasoning_model = True
            second_reply = self._ask(question)
            return second_reply._replace(tokens=completion.tokens + second_reply.tokens)

        if not completion.has_content:
            raise CraftlineError(
                f"{self._config.model} replied with no text, ending with {str(completion.finish_reason)[:40]}. "
                f"Check {self._field}.",
                field=self._field,
            )
        probabilities = _probabilities(completion.logprobs, question.choices) if "logprobs" in body else ()
        return Reply(completion.text, completion.tokens, probabilities)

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

        if question.wants_probabilities and self._gives_logprobs:
            body |= {"logprobs": True, "top_logprobs": TOP_TOKENS}
        return body

    def _learn_from_refusal(self, refusal: RequestRefused, body: dict[str, Any]) -> bool:
        """Stop sending a parameter that the endpoint has refused, and say whether asking again may now work."""
        if "max_tokens" in body and "max_tokens" in refusal.message:
            self._limit_parameter = "max_completion_tokens"
            self._is_reasoning_model = True
            return True
        if "logprobs" in body and "logprobs" in refusal.message.lower():
            self._gives_logprobs = False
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

        if question.choices:
            with suppress(ValueError, LookupError, TypeError):  # a server that ignores the schema answers in prose
                text = str(json.loads(text)["choice"])
        return _Completion(
            text=text,
            has_content=content is not None,
            finish_reason=finish_reason,
            tokens=tokens,
            logprobs=choice.get("logprobs"),
        )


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
        return bool(text.strip())
    # A weak model may pad its JSON with white space for ever. That is its answer, and more room would not help.
    is_padding = text.startswith("{") and text[-1].isspace()
    return text in choices or is_padding
