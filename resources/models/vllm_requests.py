"""What both vLLM back ends ask of vLLM, and how they check its answers."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from resources.errors import BadInput, CraftlineError
from resources.models.labeller import Generation, LabellerConfig, Prompt
from resources.models.prompt_format import PromptFormat


@dataclass(frozen=True)
class Request:
    prompt: Prompt
    tokens: list[int]  # an image is one placeholder, which vLLM expands
    length: int  # after that expansion
    span: slice  # the positions to pool; it ends at `length`


class VllmRequests:
    def __init__(self, config: LabellerConfig) -> None:
        if config.reads_images and not config.chat:
            raise BadInput(
                "labeller.chat must be true to read images, because the chat template places the image.",
                field="labeller.chat",
            )
        self._config = config
        self.format = PromptFormat(config)
        self._image_lengths: dict[tuple[int, ...], int] = {}

    def for_generating(self, prompt: Prompt) -> Request:
        return self._request(prompt, ())

    def for_pooling(self, prompt: Prompt) -> Request:
        # Later tokens don't change earlier states, so a generation that isn't pooled is left off.
        if self._config.pool_over == "prompt" or not self._config.generate_tokens:
            return self._request(prompt, ())
        if prompt.generation is None or not prompt.generation.tokens:
            raise CraftlineError("A prompt came without the generated tokens to pool over.")
        return self._request(prompt, prompt.generation.tokens)

    def expanded_tokens(self, prompt: Prompt) -> list[int]:
        """What the model reads for a prompt that has an image."""
        encoded = self.format.processor(
            text=[self.format.wrap(prompt.text)],
            images=[image_of(prompt)],
            add_special_tokens=False,
            **self.format.image_options,
        )
        return [int(token) for token in encoded["input_ids"][0]]

    def sampling(self, prompt: Prompt) -> dict[str, Any]:
        """Every filter is named, because a server fills gaps from the model's generation_config.json."""
        return {
            "max_tokens": self._config.generate_tokens,
            "temperature": self._config.temperature,
            "seed": prompt.seed(self._config.generation_seed),
            "top_k": 0,
            "top_p": 1.0,
            "min_p": 0.0,
            "repetition_penalty": 1.0,
            "presence_penalty": 0.0,
            "frequency_penalty": 0.0,
        }

    def generation(self, tokens: Sequence[int], finish_reason: str | None) -> Generation:
        wanted = self._config.generate_tokens
        ended = finish_reason == "stop" and 0 < len(tokens) <= wanted
        if not (ended or (finish_reason == "length" and len(tokens) == wanted)):
            raise CraftlineError(
                f"vLLM generated {len(tokens)} of {wanted} tokens, and gave the reason `{finish_reason}`. "
                "Check its log. Start a server with `--generation-config vllm`, so that it sets no limit of its own."
            )
        return Generation(self.format.tokenizer.decode(list(tokens), skip_special_tokens=True), tuple(tokens))

    def pool(self, request: Request, states: np.ndarray) -> np.ndarray:
        """`states` is (tokens, width) for the end of the request, or one row that vLLM has pooled."""
        with np.errstate(invalid="ignore"):
            pooled = states[request.span.start - request.length :].mean(axis=0, dtype=np.float64)
        if pooled.shape != (self._config.width,):
            raise CraftlineError(f"vLLM returned states of shape {states.shape}, not {self._config.width} wide.")
        if not np.isfinite(pooled).all():
            raise CraftlineError("vLLM returned a NaN or an infinity. Try bfloat16 or float32 as the model's dtype.")
        return pooled.astype(np.float32)

    def _request(self, prompt: Prompt, generated: Sequence[int]) -> Request:
        tokens = self.format.tokens(prompt.text)
        length = len(tokens)
        if prompt.image is not None:
            if prompt.image.shape not in self._image_lengths:  # an image's token count depends on its size alone
                self._image_lengths[prompt.image.shape] = len(self.expanded_tokens(prompt)) - length
            length += self._image_lengths[prompt.image.shape]
        self.format.require_fit(length)
        span = self._config.pooled_span(length, len(generated))
        return Request(prompt, [*tokens, *generated], length + len(generated), span)


def image_of(prompt: Prompt) -> Image.Image:
    assert prompt.image is not None
    return Image.fromarray(prompt.image)


def require_whole(request: Request, tokens_read: int) -> None:
    if tokens_read != request.length:
        raise CraftlineError(
            f"vLLM read {tokens_read} tokens of a prompt that has {request.length}. "
            "Check that it has the model's own chat template and image settings."
        )
