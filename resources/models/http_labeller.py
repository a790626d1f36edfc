"""The `http` back end is a client for `craftline serve`, and for older servers with only `/get_hidden_state`.

A *labeller* turns each prompt into a vector, its *label*. Here the server runs the model, and may also return a
*generation*, which is what the model wrote in reply.

The `Wire` classes are a prompt as JSON, for the batch route. The server reads its requests with them too.
"""

import base64
import itertools
from collections.abc import Sequence
from typing import Annotated, Any, NamedTuple, Self

import numpy as np
from pydantic import Base64Bytes, BaseModel, ConfigDict, Field, model_validator

from resources.errors import BadInput, CraftlineError
from resources.models.json_client import JsonClient, RequestRefused
from resources.models.labeller import Generation, LabellerConfig, Labels, Prompt

MAX_IMAGE_SIDE = 1024  # pixels

_URL_FIELD = "execution.server_url"

_ImageSide = Annotated[int, Field(ge=8, le=MAX_IMAGE_SIDE)]


class _Message(BaseModel):
    model_config = ConfigDict(extra="forbid")


class WireImage(_Message):
    """A `WireImage` is a prompt's image as JSON."""

    height: _ImageSide
    width: _ImageSide
    rgb: Base64Bytes  # row-major, one byte for each channel

    @model_validator(mode="after")
    def _require_every_pixel(self) -> Self:
        if len(self.rgb) != self.height * self.width * 3:
            raise ValueError("rgb must hold height × width × 3 bytes")
        return self


class WireGeneration(_Message):
    """A `WireGeneration` is a prompt's generation as JSON."""

    text: str
    tokens: tuple[Annotated[int, Field(ge=0)], ...]


class WirePrompt(_Message):
    """A `WirePrompt` is a prompt as JSON."""

    text: str = Field(min_length=1)
    image: WireImage | None = None
    generation: WireGeneration | None = None

    @classmethod
    def of(cls, prompt: Prompt) -> Self:
        """Convert a prompt for sending. A generation whose tokens are unknown is left out."""
        image = None
        if prompt.image is not None:
            height, width, _ = prompt.image.shape
            image = WireImage(height=height, width=width, rgb=base64.b64encode(prompt.image.tobytes()))

        generation = None
        if prompt.generation and prompt.generation.tokens:
            generation = WireGeneration(text=prompt.generation.text, tokens=prompt.generation.tokens)
        return cls(text=prompt.text, image=image, generation=generation)

    def prompt(self) -> Prompt:
        """Convert what was received back into a prompt."""
        image = None
        if self.image:
            image = np.frombuffer(self.image.rgb, np.uint8).reshape(self.image.height, self.image.width, 3)

        generation = None
        if self.generation:
            generation = Generation(self.generation.text, self.generation.tokens)
        return Prompt(self.text, image, generation)


class _ServedLabel(NamedTuple):
    vector: np.ndarray  # (width,) float64
    generation: Generation


class HttpLabeller:
    """An `HttpLabeller` gets its labels from the server at `execution.server_url`.

    `identity` is what the server says of its labeller. It is None for an older server, which names only its model.
    """

    def __init__(self, config: LabellerConfig) -> None:
        if not config.connection.url:
            raise BadInput(f"The http back end needs {_URL_FIELD}, such as http://127.0.0.1:5000.", field=_URL_FIELD)
        self._config = config
        self._client = JsonClient(config.connection.url, config.connection)

        health = self._client.get("/health")
        if not isinstance(health, dict) or "model" not in health:
            raise BadInput(f"{self._client.url}/health names no model. Check {_URL_FIELD}.", field=_URL_FIELD)

        self.identity: dict[str, Any] | None = None
        try:
            description = self._client.get("/identity")
        except RequestRefused as refusal:
            if refusal.status != 404:
                raise
            self._require_same_model(str(health["model"]))
        else:
            self.identity = description["labeller"]
            self._digest = description["digest"]
            self._prompts_per_request = min(config.batch_size, description["max_prompts"])

    def label(self, prompts: Sequence[Prompt]) -> Labels:
        """Return the server's vector and generation for each prompt."""
        if self.identity is None:
            labels = self._client.map(self._ask_older_server, prompts)
        else:
            size = self._prompts_per_request
            batches = [prompts[start : start + size] for start in range(0, len(prompts), size)]
            labels = list(itertools.chain.from_iterable(self._client.map(self._ask_for_batch, batches)))

        vectors = np.stack([label.vector for label in labels])
        return Labels(vectors, generations=[label.generation for label in labels])

    def _require_same_model(self, served_model: str) -> None:
        """Compare the models' names without their owners or folders, which is all that an older server allows."""
        served_name = served_model.rpartition("/")[2]
        wanted_name = self._config.model.rpartition("/")[2]
        if served_name.lower() != wanted_name.lower():
            raise BadInput(
                f"{self._client.url} serves {served_model}, but labeller.model is {self._config.model}. "
                "Make them agree.",
                field="labeller.model",
            )

    def _ask_for_batch(self, prompts: Sequence[Prompt]) -> list[_ServedLabel]:
        wire_prompts = [WirePrompt.of(prompt).model_dump(mode="json") for prompt in prompts]
        # The digest goes with every request, since the server may have restarted with another labeller.
        reply = self._client.post("/get_hidden_states", {"digest": self._digest, "prompts": wire_prompts})

        labels = reply.get("labels") if isinstance(reply, dict) else None
        if not isinstance(labels, list) or len(labels) != len(prompts):
            raise CraftlineError(f"{self._client.url} did not give one label for each of {len(prompts)} prompts.")
        return [self._parse_label(label) for label in labels]

    def _ask_older_server(self, prompt: Prompt) -> _ServedLabel:
        """Send the frame or the symbolic observation, from which an older server writes its own prompt."""
        observation = prompt.observation if prompt.image is None else prompt.image / 255
        if observation is None:
            raise CraftlineError(f"{self._client.url} takes observations, and this prompt has none.")
        return self._parse_label(self._client.post("/get_hidden_state", {"obs": observation.tolist()}))

    def _parse_label(self, label: Any) -> _ServedLabel:
        try:
            vector = np.array(label["hidden_state"], np.float64).reshape(self._config.width)
            generation = Generation(str(label.get("generated_text") or ""), tuple(label.get("generated_tokens", ())))
        except (KeyError, TypeError, ValueError):
            raise CraftlineError(
                f"{self._client.url} did not give a hidden_state of {self._config.width} numbers. "
                "Check the server, and labeller.width.",
                field="labeller.width",
            ) from None
        return _ServedLabel(vector, generation)
