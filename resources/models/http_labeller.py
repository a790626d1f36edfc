"""The `http` back end: a client for `craftline serve`, and for older servers with only `/get_hidden_state`."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from resources.errors import BadInput, CraftlineError
from resources.models.json_client import JsonClient, RequestRefused
from resources.models.labeller import Generation, LabellerConfig, Labels, Prompt
from resources.models.wire import WirePrompt

_FIELD = "execution.server_url"

Reply = tuple[np.ndarray, Generation]


class HttpLabeller:
    """`identity` is what the server says of its labeller. An older server says nothing but its model's name."""

    def __init__(self, config: LabellerConfig) -> None:
        if not config.connection.url:
            raise BadInput(f"The http back end needs {_FIELD}, such as http://127.0.0.1:5000.", field=_FIELD)
        self._config = config
        self._client = JsonClient(config.connection.url, config.connection)
        health = self._client.get("/health")
        if not isinstance(health, dict) or "model" not in health:
            raise BadInput(f"{self._client.url}/health names no model. Check {_FIELD}.", field=_FIELD)
        self.identity: dict[str, Any] | None = None
        try:
            about = self._client.get("/identity")
            self.identity, self._digest = about["labeller"], about["digest"]
            self._request_size = min(config.batch_size, about["max_prompts"])
        except RequestRefused as refusal:
            if refusal.status != 404:
                raise
            self._require_same_name(str(health["model"]))

    def label(self, prompts: Sequence[Prompt]) -> Labels:
        if self.identity is None:
            replies = self._client.map(self._ask_older_server, prompts)
        else:
            batches = [prompts[i : i + self._request_size] for i in range(0, len(prompts), self._request_size)]
            replies = [reply for batch in self._client.map(self._ask, batches) for reply in batch]
        generations = [generation for _, generation in replies]
        return Labels(np.stack([vector for vector, _ in replies]), generations=generations)

    def _require_same_name(self, served: str) -> None:
        if served.rpartition("/")[2].lower() != self._config.model.rpartition("/")[2].lower():
            raise BadInput(
                f"{self._client.url} serves {served}, but labeller.model is {self._config.model}. Make them agree.",
                field="labeller.model",
            )

    def _ask(self, prompts: Sequence[Prompt]) -> list[Reply]:
        # The digest goes with every request, since the server may have restarted with another labeller.
        body = {"digest": self._digest, "prompts": [WirePrompt.of(p).model_dump(mode="json") for p in prompts]}
        reply = self._client.post("/get_hidden_states", body)
        labels = reply.get("labels") if isinstance(reply, dict) else None
        if not isinstance(labels, list) or len(labels) != len(prompts):
            raise CraftlineError(f"{self._client.url} did not give one label for each of {len(prompts)} prompts.")
        return [self._read(label) for label in labels]

    def _ask_older_server(self, prompt: Prompt) -> Reply:
        """It writes its own prompt, from the frame or the symbolic observation."""
        seen = prompt.observation if prompt.image is None else prompt.image / 255
        if seen is None:
            raise CraftlineError(f"{self._client.url} takes observations, and this prompt has none.")
        return self._read(self._client.post("/get_hidden_state", {"obs": seen.tolist()}))

    def _read(self, label: Any) -> Reply:
        try:
            vector = np.array(label["hidden_state"], np.float64).reshape(self._config.width)
            return vector, Generation(str(label.get("generated_text") or ""), tuple(label.get("generated_tokens", ())))
        except (KeyError, TypeError, ValueError):
            raise CraftlineError(
                f"{self._client.url} did not give a hidden_state of {self._config.width} numbers. "
                "Check the server, and labeller.width.",
                field="labeller.width",
            ) from None
