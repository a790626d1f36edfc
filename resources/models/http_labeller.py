"""The `http` back end: a client for `craftline serve`, and for older servers with only `/get_hidden_state`."""

import base64
from collections.abc import Sequence
from typing import Annotated, Any, Self

import numpy as np
from pydantic import Base64Bytes, BaseModel, ConfigDict, Field, model_validator

from resources.errors import BadInput, CraftlineError
from resources.models.json_client import JsonClient, RequestRefused
from resources.models.labeller import Generation, LabellerConfig, Labels, Prompt

# Prompts and generations as JSON, for the server's batch route.


MAX_IMAGE_SIDE = 1024

Side = Annotated[int, Field(ge=8, le=MAX_IMAGE_SIDE)]


class _Message(BaseModel):
    model_config = ConfigDict(extra="forbid")


class WireImage(_Message):
    height: Side
    width: Side
    rgb: Base64Bytes  # row-major, one byte for each channel

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if len(self.rgb) != self.height * self.width * 3:
            raise ValueError("rgb must hold height × width × 3 bytes")
        return self


class WireGeneration(_Message):
    text: str
    tokens: tuple[Annotated[int, Field(ge=0)], ...]


class WirePrompt(_Message):
    text: str = Field(min_length=1)
    image: WireImage | None = None
    generation: WireGeneration | None = None

    @classmethod
    def of(cls, prompt: Prompt) -> Self:
        image, generation = None, None
        if prompt.image is not None:
            height, width, _ = prompt.image.shape
            image = WireImage(height=height, width=width, rgb=base64.b64encode(prompt.image.tobytes()))
        if prompt.generation and prompt.generation.tokens:
            generation = WireGeneration(text=prompt.generation.text, tokens=prompt.generation.tokens)
        return cls(text=prompt.text, image=image, generation=generation)

    def prompt(self) -> Prompt:
        image = None
        if self.image:
            image = np.frombuffer(self.image.rgb, np.uint8).reshape(self.image.height, self.image.width, 3)
        generation = Generation(self.generation.text, self.generation.tokens) if self.generation else None
        return Prompt(self.text, image, generation)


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
