"""Replies from any endpoint that speaks OpenAI's chat completions."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from resources.errors import BadInput, CraftlineError
from resources.models.chat_messages import user_messages
from resources.models.json_client import JsonClient
from resources.models.labeller import LabellerConfig
from resources.models.replier import Question, Reply

ROUTE = "/v1/chat/completions"


class OpenAiReplier:
    def __init__(self, config: LabellerConfig) -> None:
        self._field = field = f"execution.{config.role}_url"
        if not config.connection.url:
            raise BadInput(f"The {config.role} is behind an endpoint. Set {field} to its address.", field=field)
        address = config.connection.url.rstrip("/").removesuffix("/v1")
        # Each role has a key of its own, so that no service sees another's.
        self._config = config
        self._client = JsonClient(address, config.connection, field, f"CRAFTLINE_{config.role.upper()}_KEY")

    def reply(self, questions: Sequence[Question]) -> list[Reply]:
        return self._client.map(self._ask, questions)

    def _ask(self, question: Question) -> Reply:
        body = {
            "model": self._config.model,
            "messages": user_messages(question.text, question.image),
            "max_tokens": question.max_tokens,
            "temperature": self._config.temperature,
            "seed": question.seed,
        }
        answer = self._client.post(ROUTE, body | (_one_of(question.choices) if question.choices else {}))
        try:
            text = (answer["choices"][0]["message"]["content"] or "") + ""
        except (LookupError, TypeError):
            message = f"{self._client.url}{ROUTE} sent no chat reply. Check {self._field}."
            raise CraftlineError(message, field=self._field) from None
        tokens = len((question.text + text).encode(errors="replace"))  # the most it can be, if the server won't say
        with suppress(ValueError, LookupError, TypeError):
            tokens = max(int(answer["usage"]["total_tokens"]), 1)
        if question.choices:
            with suppress(ValueError, LookupError, TypeError):  # a server that ignores the schema answers in prose
                text = str(json.loads(text)["choice"])
        return Reply(text, tokens)


def _one_of(choices: Sequence[str]) -> dict[str, Any]:
    schema = {
        "type": "object",
        "properties": {"choice": {"type": "string", "enum": list(choices)}},
        "required": ["choice"],
        "additionalProperties": False,
    }
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "choice", "strict": True, "schema": schema}}
    }
