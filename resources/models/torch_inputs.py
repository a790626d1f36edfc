"""Prompts as the tensors that a transformers model takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from PIL import Image
from torch.nn.utils.rnn import pad_sequence

from resources.errors import BadInput
from resources.models.labeller import Prompt
from resources.models.prompt_format import PromptFormat

_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")


@dataclass(frozen=True)
class Encoded:
    prompt: list[int]  # with the image's tokens
    generated: list[int]
    extras: dict[str, torch.Tensor]  # what the processor adds for an image, each with a leading batch axis

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.generated


def encode(prompt: Prompt, form: PromptFormat) -> Encoded:
    if prompt.image is None:
        tokens, extras = form.tokens(prompt.text), {}
    else:
        extras = dict(
            form.processor(
                text=[form.wrap(prompt.text)],
                images=[[Image.fromarray(prompt.image)]],
                add_special_tokens=False,
                return_tensors="pt",
                **form.image_options,
            )
        )
        tokens = extras.pop("input_ids")[0].tolist()
        del extras["attention_mask"]
    form.require_fit(len(tokens))
    generated = list(prompt.generation.tokens) if prompt.generation else []
    if max(generated, default=0) >= form.model_config.get_text_config().vocab_size:  # it would crash a GPU
        raise BadInput(f"A generation holds token {max(generated)}, which this model doesn't have.")
    return Encoded(tokens, generated, extras)


def collate(batch: Sequence[Encoded], side: Literal["left", "right"], skip: int = 0) -> dict[str, torch.Tensor]:
    """The first `skip` tokens are left out, because a cache holds them. The mask still covers them."""

    def padded(rows: list[list[int]]) -> torch.Tensor:
        return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_side=side)

    inputs = {
        "input_ids": padded([row.tokens[skip:] for row in batch]),
        "attention_mask": padded([[1] * len(row.tokens) for row in batch]),
    }
    for name in batch[0].extras:
        if name in _TOKEN_TYPES:
            inputs[name] = padded([row.extras[name][0].tolist() + [0] * len(row.generated) for row in batch])
        else:
            inputs[name] = torch.cat([row.extras[name] for row in batch])
    return inputs
