"""Loading a decoder, reading its layers, and generating with it."""

import functools
import inspect
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from typing import Any, Literal

import numpy as np
import torch
import transformers
from PIL import Image
from torch.nn.utils.rnn import pad_sequence

from resources.errors import BadInput, CraftlineError
from resources.models.architecture import architecture_of, kind_of, lacks_weights, load_model
from resources.models.labeller import LabellerConfig, Prompt
from resources.models.prompt_format import PromptFormat, refuse_model
from resources.runtime.devices import torch_device

# Prompts as the tensors that a transformers model takes.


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


ROUNDING = {"float32": 1e-4, "bfloat16": 5e-2}  # as a share of a vector's length


class _StopForward(Exception):
    """Ends a forward pass once the last wanted layer has run."""


class TorchModel:
    def __init__(self, config: LabellerConfig, has_vision: bool) -> None:
        self._config, self.device = config, torch_device(config.device)
        self._model = _load(config, has_vision).to(self.device)
        self._body = self._model.base_model  # without the language-model head
        decoder = self._body.get_decoder() if has_vision else self._body
        self._depth = self._model.config.get_text_config().num_hidden_layers
        stacks = (m for m in decoder.modules() if isinstance(m, torch.nn.ModuleList) and len(m) == self._depth)
        self.layers: Sequence[torch.nn.Module] = list(next(stacks, []))  # none, if it shares them
        # Recurrent models have names of their own for it, and transformers renamed it during version 5.
        taken = inspect.signature(self._body.forward).parameters
        self.cache_argument = next((name for name in ("cache", "cache_params") if name in taken), "past_key_values")

        if config.generate_tokens:
            ends = self._model.generation_config.eos_token_id
            self.end_tokens: list[int] = [ends] if isinstance(ends, int) else list(ends or ())
            # The model's own defaults, such as a repetition penalty, would be settings that nobody recorded.
            self._model.generation_config = transformers.GenerationConfig(
                max_new_tokens=config.generate_tokens,
                eos_token_id=ends,
                pad_token_id=0,
                do_sample=False,
                suppress_tokens=_placeholders(self._model.config) or None,
            )

    def new_cache(self) -> Any:
        return transformers.DynamicCache(config=self._model.config)

    @torch.no_grad()
    def states(self, inputs: Mapping[str, torch.Tensor], wanted: Sequence[int], cache: Any = None) -> torch.Tensor:
        """(wanted, batch, tokens, width) float32: those entries of transformers' `hidden_states`."""
        arguments = self._on_device(inputs) | {"use_cache": cache is not None}
        arguments |= {} if cache is None else {self.cache_argument: cache}
        if not self.layers:
            every = self._body(**arguments, output_hidden_states=True).hidden_states
            return torch.stack([every[layer] for layer in wanted]).float()
        found: dict[int, torch.Tensor] = {}

        def keep(layer: int, states: Any) -> None:
            found[layer] = (states[0] if isinstance(states, tuple | list) else states).to(torch.float32, copy=True)
            if layer == max(wanted):
                raise _StopForward

        with ExitStack() as hooks, suppress(_StopForward):
            for k in wanted:
                if k == 0:
                    hooks.enter_context(self.layers[0].register_forward_pre_hook(lambda _, args: keep(0, args)))
                elif k < self._depth:
                    hooks.enter_context(self.layers[k - 1].register_forward_hook(lambda _, __, out, k=k: keep(k, out)))
            keep(self._depth, self._body(**arguments).last_hidden_state)
        return torch.stack([found[layer] for layer in wanted])

    @functools.cached_property
    def can_pad_on_the_left(self) -> bool:
        """Whether it then scores the next token as it does alone. Some recurrent models read the padding."""
        tokens, mask = torch.arange(5, 29).reshape(2, 12), (torch.arange(12) >= torch.tensor([[0], [7]])).long()
        scores: list[torch.Tensor] = []

        def keep(_: torch.Tensor, own: torch.Tensor) -> torch.Tensor:
            scores.append(own[-1].float().nan_to_num(neginf=0).cpu())
            return own

        for inputs in ((tokens * mask, mask), (tokens[1:, 7:], mask[1:, 7:])):
            self.generate(
                dict(zip(("input_ids", "attention_mask"), inputs, strict=True)),
                [0] * len(inputs[0]),
                [keep],
                max_new_tokens=1,
            )
        return self.agree(scores[0].numpy(), scores[1].numpy())

    def agree(self, ours: np.ndarray, plain: np.ndarray) -> bool:
        """Up to rounding, in each vector."""
        errors, sizes = np.linalg.norm(ours - plain, axis=-1), np.linalg.norm(plain, axis=-1)
        return bool((errors <= ROUNDING[self._config.dtype] * sizes).all())

    @torch.no_grad()
    def generate(
        self, inputs: Mapping[str, torch.Tensor], seeds: Sequence[int], limits: Sequence[Any] = (), **options: Any
    ) -> list[list[int]]:
        """From left-padded prompts. Each result stops after its first end token. `limits` are logits processors."""
        sampler = _Sampler(self._config.temperature, seeds, self._config.section, self.device)
        choose = transformers.LogitsProcessorList([*limits, sampler])
        output = self._model.generate(**self._on_device(inputs), logits_processor=choose, **options)
        rows = output[:, inputs["input_ids"].shape[1] :].tolist()
        return [row[: next((i + 1 for i, token in enumerate(row) if token in self.end_tokens), None)] for row in rows]

    def _on_device(self, inputs: Mapping[str, torch.Tensor]) -> dict[str, Any]:
        dtype = self._model.dtype
        return {name: t.to(self.device, dtype if t.is_floating_point() else t.dtype) for name, t in inputs.items()}


class _Sampler(transformers.LogitsProcessor):
    """Turns greedy decoding into sampling by Gumbel-max, with a stream for each row, so batches don't matter."""

    def __init__(
        self, temperature: float, seeds: Sequence[int], section: str = "labeller", device: Any = "cpu"
    ) -> None:
        self._temperature, self._section = temperature, section
        self._generators = [torch.Generator(device).manual_seed(seed) for seed in seeds]

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> Any:
        if scores.isnan().any():
            raise CraftlineError(f"The model gave NaN while generating. Check its weights and {self._section}.dtype.")
        if not self._temperature:
            return scores
        waits = torch.empty(scores.shape, device=scores.device)
        for row, generator in zip(waits, self._generators, strict=True):
            row.exponential_(generator=generator)
        return scores / self._temperature - waits.log()


def _placeholders(architecture: Any) -> list[int]:
    """Tokens that stand for a picture. An untrained model would write them, and then fail to read its own reply."""
    tokens = (getattr(architecture, f"{kind}_token_id", None) for kind in ("image", "video"))
    return [token for token in tokens if token is not None]


def _load(config: LabellerConfig, has_vision: bool) -> Any:
    if (kind := kind_of(architecture_of(config), config)) != "decoder":
        raise refuse_model(config, f"is a {kind}, and can't write. Choose a decoder-only language model")
    loader: Any = transformers.AutoModel
    if has_vision:
        loader = transformers.AutoModelForImageTextToText
    elif config.generate_tokens:
        loader = transformers.AutoModelForCausalLM
    model, missing = load_model(loader, config)
    if missing:
        raise lacks_weights(config, missing[0])
    return model
