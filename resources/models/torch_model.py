"""A transformers decoder is loaded and run here: prompts become its tensors, its layers are read, and it generates.

A prompt's *generation* is what the model wrote in reply to it. Where there is one, the model reads it after the prompt.
"""

import functools
import inspect
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, field
from typing import Any, Literal

import numpy as np
import torch
import transformers
from PIL import Image
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.utils.rnn import pad_sequence

from resources.errors import BadInput, CraftlineError
from resources.models.architecture import kind_of, load_architecture, load_model, missing_weights_error
from resources.models.labeller import LabellerConfig, Prompt
from resources.models.prompt_format import PromptFormat, model_error
from resources.runtime.devices import move_to_device, true_float32

ROUNDING_TOLERANCE = {"float32": 1e-4, "bfloat16": 5e-2}  # as a share of a vector's length

# All but cuDNN's, which compiles itself for each new shape, and nearly every batch of prompts has a new one.
_ATTENTION_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]

_INPUTS_PER_TOKEN = ("token_type_ids", "mm_token_type_ids")  # of those that come with an image; they need padding


@dataclass(frozen=True)
class EncodedPrompt:
    """An `EncodedPrompt` is a prompt and its generation as the model's tokens, with the tensors of its image."""

    prompt: list[int]  # with the image's tokens
    generated: list[int] = field(default_factory=list)
    image_inputs: dict[str, Tensor] = field(default_factory=dict)  # each with a leading batch axis of 1

    @property
    def tokens(self) -> list[int]:
        """The model reads these tokens: the prompt's, and then the generation's."""
        return self.prompt + self.generated

    def goes_on_from(self, prefix: list[int]) -> bool:
        """Say whether the prompt begins with these tokens, and has more after them."""
        return len(self.prompt) > len(prefix) and self.prompt[: len(prefix)] == prefix


def encode(prompt: Prompt, prompt_format: PromptFormat) -> EncodedPrompt:
    """Tokenise a prompt and process its image. Refuse one that is too long for the model."""
    if prompt.image is None:
        tokens = prompt_format.tokens(prompt.text)
        image_inputs = {}
    else:
        processed = prompt_format.processor(
            text=[prompt_format.wrap(prompt.text)],
            images=[[Image.fromarray(prompt.image)]],
            add_special_tokens=False,
            return_tensors="pt",
            **prompt_format.image_options,
        )
        image_inputs = dict(processed)
        tokens = image_inputs.pop("input_ids")[0].tolist()
        del image_inputs["attention_mask"]
    prompt_format.require_fit(len(tokens))

    generated = list(prompt.generation.tokens) if prompt.generation else []
    if max(generated, default=0) >= prompt_format.model_config.get_text_config().vocab_size:  # it would crash a GPU
        raise BadInput(f"A generation holds token {max(generated)}, which this model doesn't have.")
    return EncodedPrompt(tokens, generated, image_inputs)


def collate(
    batch: Sequence[EncodedPrompt], padding_side: Literal["left", "right"], cached_tokens: int = 0
) -> dict[str, Tensor]:
    """Pad a batch of prompts into the model's keyword arguments.

    The first `cached_tokens` of each are left out, because a cache holds them. The mask still covers them.
    """

    def pad(rows: list[list[int]]) -> Tensor:
        return pad_sequence([torch.tensor(row) for row in rows], batch_first=True, padding_side=padding_side)

    inputs = {
        "input_ids": pad([row.tokens[cached_tokens:] for row in batch]),
        "attention_mask": pad([[1] * len(row.tokens) for row in batch]),
    }
    for name in batch[0].image_inputs:
        if name in _INPUTS_PER_TOKEN:  # generated tokens are text, whose type is 0
            inputs[name] = pad([row.image_inputs[name][0].tolist() + [0] * len(row.generated) for row in batch])
        else:
            inputs[name] = torch.cat([row.image_inputs[name] for row in batch])
    return inputs


def to_device(inputs: Mapping[str, Tensor], device: torch.device, float_dtype: torch.dtype) -> dict[str, Any]:
    """Move a model's inputs to its device, and convert those that are floats to its type."""
    return {
        name: tensor.to(device, float_dtype if tensor.is_floating_point() else tensor.dtype)
        for name, tensor in inputs.items()
    }


def has_only_full_attention(cache: Any) -> bool:
    """Say whether each layer of a key-value cache keeps every token, with no sliding window and no recurrent state."""
    return all(type(layer) is transformers.DynamicLayer for layer in cache.layers)


class _StopForward(Exception):
    """A hook raises this to end a forward pass once the last wanted layer has run."""


class TorchModel:
    """A `TorchModel` is a decoder on its device, which gives the states of its layers, and generates.

    `layers` are its blocks in order, and are empty if it has no list of them, as when they share their weights.
    `end_tokens` is set only if the config asks for generated tokens.
    """

    def __init__(self, config: LabellerConfig, has_vision: bool) -> None:
        self._config = config
        self._model = move_to_device(_load_decoder(config, has_vision), config.device)
        self.device: torch.device = self._model.device
        self._body = self._model.base_model  # without the language-model head
        self._depth = self._model.config.get_text_config().num_hidden_layers

        text_decoder = self._body.get_decoder() if has_vision else self._body
        self.layers: Sequence[nn.Module] = _find_layers(text_decoder, self._depth)
        self.cache_argument = _cache_argument_of(self._body)

        if config.generate_tokens:
            eos_token_id = self._model.generation_config.eos_token_id
            self.end_tokens: list[int] = [eos_token_id] if isinstance(eos_token_id, int) else list(eos_token_id or ())
            # The model's own defaults, such as a repetition penalty, would be settings that nobody recorded.
            self._model.generation_config = transformers.GenerationConfig(
                max_new_tokens=config.generate_tokens,
                eos_token_id=eos_token_id,
                pad_token_id=0,
                do_sample=False,
                suppress_tokens=_picture_tokens(self._model.config) or None,
            )

    def new_cache(self) -> Any:
        """Make an empty key-value cache for this model."""
        return transformers.DynamicCache(config=self._model.config)

    @torch.no_grad()
    @true_float32()
    @sdpa_kernel(_ATTENTION_KERNELS)
    def states(self, inputs: Mapping[str, Tensor], layers: Sequence[int], cache: Any = None) -> Tensor:
        """Return those entries of transformers' `hidden_states`, as (layers, batch, tokens, width) float32.

        Layer 0 is the embeddings. The pass reads and extends `cache`, if there is one.
        """
        arguments = to_device(inputs, self.device, self._model.dtype)
        arguments["use_cache"] = cache is not None
        if cache is not None:
            arguments[self.cache_argument] = cache

        if self.layers:
            return self._states_from_hooks(arguments, layers)
        hidden_states = self._body(**arguments, output_hidden_states=True).hidden_states
        return torch.stack([hidden_states[layer] for layer in layers]).float()

    def _states_from_hooks(self, arguments: dict[str, Any], layers: Sequence[int]) -> Tensor:
        """Keep only the wanted layers' states, and stop the pass after the last of them."""
        states_by_layer: dict[int, Tensor] = {}

        def keep(layer: int, values: Any) -> None:
            states = values[0] if isinstance(values, tuple | list) else values
            states_by_layer[layer] = states.to(torch.float32, copy=True)
            if layer == max(layers):
                raise _StopForward

        def keep_embeddings(_block: nn.Module, block_inputs: Any) -> None:
            keep(0, block_inputs)

        def keep_output(layer: int, _block: nn.Module, _inputs: Any, output: Any) -> None:
            keep(layer, output)

        with ExitStack() as hooks, suppress(_StopForward):
            for layer in layers:
                if layer == 0:
                    hooks.enter_context(self.layers[0].register_forward_pre_hook(keep_embeddings))
                elif layer < self._depth:
                    block = self.layers[layer - 1]
                    hooks.enter_context(block.register_forward_hook(functools.partial(keep_output, layer)))
            # The last layer's states are those after the final norm, so they come from the model's output.
            keep(self._depth, self._body(**arguments).last_hidden_state)
        return torch.stack([states_by_layer[layer] for layer in layers])

    @torch.no_grad()
    @true_float32()
    def generate(
        self, inputs: Mapping[str, Tensor], seeds: Sequence[int], logits_processors: Sequence[Any] = (), **options: Any
    ) -> list[list[int]]:
        """Return the tokens that are written after each left-padded prompt, up to and with the first end token.

        Each prompt has a seed. `options` go to transformers' `generate`.
        """
        sampler = _Sampler(self._config.temperature, seeds, self._config.section, self.device)
        output = self._model.generate(
            **to_device(inputs, self.device, self._model.dtype),
            logits_processor=transformers.LogitsProcessorList([*logits_processors, sampler]),
            **options,
        )
        prompt_length = inputs["input_ids"].shape[1]
        return [self._cut_after_end(tokens) for tokens in output[:, prompt_length:].tolist()]

    def _cut_after_end(self, tokens: list[int]) -> list[int]:
        for position, token in enumerate(tokens):
            if token in self.end_tokens:
                return tokens[: position + 1]
        return tokens

    @functools.cached_property
    def can_pad_on_the_left(self) -> bool:
        """A model can if a padded prompt's next token scores as it does alone. Some recurrent models read padding."""
        padding = 7
        tokens = torch.arange(5, 29).reshape(2, 12)  # ids that any vocabulary has
        mask = torch.ones_like(tokens)
        mask[1, :padding] = 0

        padded_scores = self._last_prompts_scores(tokens.masked_fill(mask == 0, 0), mask)
        lone_scores = self._last_prompts_scores(tokens[1:, padding:], mask[1:, padding:])
        return self.agree_up_to_rounding(padded_scores, lone_scores)

    def _last_prompts_scores(self, input_ids: Tensor, attention_mask: Tensor) -> np.ndarray:
        """Return the (vocabulary,) scores for the token after the last prompt of a batch."""
        recorded_scores = []

        def record(_input_ids: Tensor, scores: Tensor) -> Tensor:
            recorded_scores.append(scores[-1].float().nan_to_num(neginf=0).cpu())
            return scores

        inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
        self.generate(inputs, seeds=[0] * len(input_ids), logits_processors=[record], max_new_tokens=1)
        return recorded_scores[0].numpy()

    def agree_up_to_rounding(self, vectors: np.ndarray, expected: np.ndarray) -> bool:
        """Say whether each (..., width) vector is the expected one, but for the rounding of this model's type."""
        errors = np.linalg.norm(vectors - expected, axis=-1)
        lengths = np.linalg.norm(expected, axis=-1)
        return bool((errors <= ROUNDING_TOLERANCE[self._config.dtype] * lengths).all())


class _Sampler(transformers.LogitsProcessor):
    """A `_Sampler` turns greedy decoding into sampling, by the Gumbel-max trick.

    Each row has a random stream to itself, so batches don't matter.
    """

    def __init__(
        self, temperature: float, seeds: Sequence[int], section: str = "labeller", device: Any = "cpu"
    ) -> None:
        self._temperature = temperature
        self._section = section
        self._generators = [torch.Generator(device).manual_seed(seed) for seed in seeds]

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        if scores.isnan().any():
            raise CraftlineError(f"The model gave NaN while generating. Check its weights and {self._section}.dtype.")
        if not self._temperature:
            return scores

        exponentials = torch.empty(scores.shape, device=scores.device)
        for row, generator in zip(exponentials, self._generators, strict=True):
            row.exponential_(generator=generator)
        return scores / self._temperature - exponentials.log()  # minus the log of an exponential is Gumbel noise


def _load_decoder(config: LabellerConfig, has_vision: bool) -> Any:
    kind = kind_of(load_architecture(config), config)
    if kind != "decoder":
        raise model_error(config, f"is a {kind}, and can't write. Choose a decoder-only language model")

    auto_class: Any
    if has_vision:
        auto_class = transformers.AutoModelForImageTextToText
    elif config.generate_tokens:
        auto_class = transformers.AutoModelForCausalLM
    else:
        auto_class = transformers.AutoModel  # with no language-model head

    model, missing_weights = load_model(auto_class, config)
    if missing_weights:
        raise missing_weights_error(config, missing_weights[0])
    return model


def _find_layers(decoder: nn.Module, depth: int) -> list[nn.Module]:
    """Return the first list of `depth` modules in a decoder. Each architecture has its own name for it."""
    for module in decoder.modules():
        if isinstance(module, nn.ModuleList) and len(module) == depth:
            return list(module)
    return []


def _cache_argument_of(body: nn.Module) -> str:
    """Return the name under which a model takes its cache.

    Recurrent models have names of their own for it, and transformers renamed it during version 5.
    """
    parameters = inspect.signature(body.forward).parameters
    for name in ("cache", "cache_params"):
        if name in parameters:
            return name
    return "past_key_values"


def _picture_tokens(architecture: Any) -> list[int]:
    """Return the tokens that stand for a picture. An untrained model would write them, then fail to read its reply."""
    tokens = [getattr(architecture, name, None) for name in ("image_token_id", "video_token_id")]
    return [token for token in tokens if token is not None]
