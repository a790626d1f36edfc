"""Prompts and generations as JSON, for the server's batch route."""

import base64
from typing import Annotated, Self

import numpy as np
from pydantic import Base64Bytes, BaseModel, ConfigDict, Field, model_validator

from resources.models.labeller import Generation, Prompt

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
