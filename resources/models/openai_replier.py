"""Replies from any endpoint that speaks OpenAI's chat completions."""

import json
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from resources.errors import BadInput, CraftlineError
from resources.models.json_client import JsonClient
from resources.models.labeller import LabellerConfig
from resources.models.replier import Question

FIELD, ROUTE = "execution.player_url", "/v1/chat/completions"
KEY_VARIABLE = "CRAFTLINE_PLAYER_KEY"  # not the label server's token, which another service must never see


class OpenAiReplier:
    def __init__(self, config: LabellerConfig) -> None:
        if not config.connection.url:
            raise BadInput(f"The player is behind an endpoint. Set {FIELD} to its address.", field=FIELD)
        address = config.connection.url.rstrip("/").removesuffix("/v1")
        self._config, self._client = config, JsonClient(address, config.connection, FIELD, KEY_VARIABLE)

    def reply(self, questions: Sequence[Question]) -> list[str]:
        return self._client.map(self._ask, questions)

    def _ask(self, question: Question) -> str:
        body = {
            "model": self._config.model,
            "messages": [{"role": "user", "content": question.text}],
            "max_tokens": question.max_tokens,
            "temperature": self._config.temperature,
            "seed": question.seed,
        }
        answer = self._client.post(ROUTE, body | (_one_of(question.choices) if question.choices else {}))
        try:
            text = (answer["choices"][0]["message"]["content"] or "") + ""
        except (LookupError, TypeError):
            raise CraftlineError(f"{self._client.url}{ROUTE} sent no chat reply. Check {FIELD}.", field=FIELD) from None
        if question.choices:
            with suppress(ValueError, LookupError, TypeError):  # a server that ignores the schema answers in prose
                return str(json.loads(text)["choice"])
        return text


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
