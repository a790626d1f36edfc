"""Both vLLM back ends, the engine in this process and the server, make their requests and check the answers here.

A *label* is a prompt's vector: the model's hidden states, averaged over a *span* of its tokens. A *generation* is what
the model wrote in reply to the prompt, and the span may cover that too.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from PIL import Image

from resources.errors import BadInput, CraftlineError
from resources.models.labeller import Generation, LabellerConfig, Prompt
from resources.models.prompt_format import PromptFormat


@dataclass(frozen=True)
class VllmRequest:
    """A `VllmRequest` is one tokenised prompt for vLLM, followed by its generation if that is pooled over."""

    prompt: Prompt
    tokens: list[int]  # an image is one placeholder, which vLLM expands
    length: int  # in tokens, after that expansion
    span: slice  # the positions to pool; it ends at `length`

    def require_fully_read(self, tokens_read: int) -> None:
        """Refuse an answer for which vLLM read another number of tokens than this request has."""
        if tokens_read != self.length:
            raise CraftlineError(
                f"vLLM read {tokens_read} tokens of a prompt that has {self.length}. "
                "Check that it has the model's own chat template and image settings."
            )


class VllmRequests:
    """`VllmRequests` turns prompts into requests for one model, and vLLM's answers into generations and labels."""

    def __init__(self, config: LabellerConfig) -> None:
        if config.reads_images and not config.chat:
            raise BadInput(
                "labeller.chat must be true to read images, because the chat template places the image.",
                field="labeller.chat",
            )
        self._config = config
        self.format = PromptFormat(config)
        self._tokens_added_by_image: dict[tuple[int, ...], int] = {}  # by its shape, which alone decides that

    def for_generating(self, prompt: Prompt, prompt_format: PromptFormat | None = None) -> VllmRequest:
        """Make the request for a reply to a prompt, which is put in the model's usual format unless one is given."""
        return self._request(prompt, generated=(), prompt_format=prompt_format)

    def for_pooling(self, prompt: Prompt) -> VllmRequest:
        """Make the request for the states from which a prompt's label is pooled."""
        # Later tokens don't change earlier states, so a generation that isn't pooled is left off.
        if self._config.pool_over == "prompt" or not self._config.generate_tokens:
            return self._request(prompt, generated=())
        if prompt.generation is None or not prompt.generation.tokens:
            raise CraftlineError("A prompt came without the generated tokens to pool over.")
        return self._request(prompt, prompt.generation.tokens)

    def expanded_tokens(self, prompt: Prompt) -> list[int]:
        """Return the tokens that the model reads for a prompt that has an image, with its placeholder expanded."""
        processed = self.format.processor(
            text=[self.format.wrap(prompt.text)],
            images=[image_of(prompt)],
            add_special_tokens=False,
            **self.format.image_options,
        )
        return [int(token) for token in processed["input_ids"][0]]

    def sampling_options(self, prompt: Prompt) -> dict[str, Any]:
        """Return the keyword arguments of vLLM's `SamplingParams` for a prompt.

        Every filter is named, because a server fills gaps from the model's generation_config.json.
        """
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

    def decode_generation(self, tokens: Sequence[int], finish_reason: str | None) -> Generation:
        """Decode generated tokens. Refuse them unless the model ended them itself, or wrote all that were asked for."""
        token_limit = self._config.generate_tokens
        model_stopped = finish_reason == "stop" and 0 < len(tokens) <= token_limit
        reached_limit = finish_reason == "length" and len(tokens) == token_limit
        if not (model_stopped or reached_limit):
            raise CraftlineError(
                f"vLLM generated {len(tokens)} of {token_limit} tokens, and gave the reason `{finish_reason}`. "
                "Check its log. Start a server with `--generation-config vllm`, so that it sets no limit of its own."
            )
        return Generation(self.format.tokenizer.decode(list(tokens), skip_special_tokens=True), tuple(tokens))

    def pool(self, request: VllmRequest, states: np.ndarray) -> np.ndarray:
        """Average states into a (width,) float32 label.

        `states` is (tokens, width) for the end of the request, or one row that vLLM has pooled.
        """
        start_from_the_end = request.span.start - request.length  # negative
        with np.errstate(invalid="ignore"):
            label = states[start_from_the_end:].mean(axis=0, dtype=np.float64)

        if label.shape != (self._config.width,):
            raise CraftlineError(f"vLLM returned states of shape {states.shape}, not {self._config.width} wide.")
        if not np.isfinite(label).all():
            raise CraftlineError("vLLM returned a NaN or an infinity. Try bfloat16 or float32 as the model's dtype.")
        return label.astype(np.float32)

    def _request(
        self, prompt: Prompt, generated: Sequence[int], prompt_format: PromptFormat | None = None
    ) -> VllmRequest:
        tokens = (prompt_format or self.format).tokens(prompt.text)
        prompt_length = len(tokens)
        if prompt.image is not None:
            shape = prompt.image.shape
            if shape not in self._tokens_added_by_image:
                unexpanded_tokens = self.format.tokens(prompt.text)
                self._tokens_added_by_image[shape] = len(self.expanded_tokens(prompt)) - len(unexpanded_tokens)
            prompt_length += self._tokens_added_by_image[shape]
        self.format.require_fit(prompt_length)

        return VllmRequest(
            prompt=prompt,
            tokens=[*tokens, *generated],
            length=prompt_length + len(generated),
            span=self._config.pooled_span(prompt_length, len(generated)),
        )


def image_of(prompt: Prompt) -> Image.Image:
    """Return the image of a prompt that has one, as vLLM and transformers' processors take it."""
    assert prompt.image is not None
    return Image.fromarray(prompt.image)
