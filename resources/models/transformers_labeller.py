"""The `transformers` back end, on a CPU or a GPU: the labeller for each kind of model, and that for decoders."""

import copy
import functools
import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers.cache_utils import DynamicLayer

from resources.models.architecture import architecture_of, kind_of
from resources.models.batching import ShrinkingBatches
from resources.models.encoder_labellers import SentenceLabeller, TextEncoderLabeller, VisionEncoderLabeller
from resources.models.labeller import Generation, Labeller, LabellerConfig, Labels, Prompt
from resources.models.prompt_format import PromptFormat, refuse_model
from resources.models.torch_model import Encoded, TorchModel, collate, encode

# Computing once the tokens that a batch's prompts have in common.
# In a causal model, prompts that begin alike have the same states until they differ. Scenes mostly do, so the layers
# that work on one token at a time, where nearly all the time goes, are given only the distinct ones, and no padding.


class Distinct(NamedTuple):
    """Positions count along a (prompts, tokens) batch, row by row."""

    positions: Tensor  # (distinct,) those to compute
    sources: Tensor  # (prompts, tokens) which of those each position equals; any, where it doesn't matter

    @classmethod
    def among(cls, rows: Sequence[Sequence[int]], wanted: Sequence[range], device: torch.device) -> Self:
        """`wanted` are each row's tokens that matter."""
        width = max(map(len, rows))
        prefixes: dict[tuple[int, int], int] = {}  # numbered, by the number of their own prefix and their last token
        found: dict[int, int] = {}
        positions: list[int] = []
        sources = [[0] * width for _ in rows]
        for row, tokens in enumerate(rows):
            prefix = -1
            for column, token in enumerate(tokens):
                prefix = prefixes.setdefault((prefix, token), len(prefixes))
                if column in wanted[row]:
                    if prefix not in found:
                        found[prefix] = len(positions)
                        positions.append(row * width + column)
                    sources[row][column] = found[prefix]
        return cls(torch.tensor(positions, device=device), torch.tensor(sources, device=device))


@contextmanager
def computing_once(layers: Sequence[nn.Module], everywhere: Distinct, at_the_end: Distinct) -> Iterator[None]:
    """No token reads the output of the last layer's feed-forward block, so that is needed only `at_the_end`."""
    with ExitStack() as hooks:
        for layer in layers:
            for name, part in layer.named_children():
                if name == "mlp" and _is_plain(part):
                    _narrow(hooks, part, at_the_end if layer is layers[-1] else everywhere)
                else:
                    for linear in (module for module in part.modules() if type(module) is nn.Linear):
                        _narrow(hooks, linear, everywhere)
        yield


def _is_plain(feed_forward: nn.Module) -> bool:
    """Linear maps and activations alone, with no router and no convolution over tokens."""
    return all(type(part) is nn.Linear or not list(part.parameters()) for part in feed_forward.children())


def _narrow(hooks: ExitStack, module: nn.Module, distinct: Distinct) -> None:
    is_narrowed = False

    def gather(_: nn.Module, inputs: tuple[Any, ...]) -> tuple[Tensor] | None:
        nonlocal is_narrowed
        is_narrowed = len(inputs) == 1 and inputs[0].shape[:-1] == distinct.sources.shape
        return (inputs[0].flatten(0, 1).index_select(0, distinct.positions)[None],) if is_narrowed else None

    def scatter(_: nn.Module, __: Any, output: Tensor) -> Tensor | None:
        return nn.functional.embedding(distinct.sources, output[0]) if is_narrowed else None

    hooks.enter_context(module.register_forward_pre_hook(gather))
    hooks.enter_context(module.register_forward_hook(scatter))


# Continuing a batch of prompts from one cached prefix, without a copy of it for each.


SHARE_KEYS = "TRANSFORMERS_SDPA_FORCE_GQA"


class _SharedLayer(DynamicLayer):
    """It keeps nothing of the batch, so only one layer's keys and values are in memory at a time."""

    def __init__(self, prefix: DynamicLayer) -> None:
        vars(self).update(vars(prefix))

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return _after(self.keys, key_states), _after(self.values, value_states)


def _after(prefix: Any, own: Tensor) -> Tensor:
    """Both are (prompts, heads, tokens, width), and the prefix has one prompt."""
    return torch.cat([prefix.expand(len(own), -1, -1, -1), own], dim=2)


@contextmanager
def continuing(prefix: Any, prompts: int, device: torch.device) -> Iterator[Any]:
    """A cache for one forward pass. `prefix` is left as it was."""
    if all(type(layer) is DynamicLayer for layer in prefix.layers):
        cache = copy.copy(prefix)
        cache.layers = [_SharedLayer(layer) for layer in prefix.layers]
    else:  # sliding windows and recurrent layers change what they hold
        cache = copy.deepcopy(prefix)
        cache.reorder_cache(torch.zeros(prompts, dtype=torch.long, device=device))
    # Given a mask, transformers copies the keys for each head that shares them. Only a GPU's kernels need that.
    is_ours = device.type == "cpu" and SHARE_KEYS not in os.environ
    if is_ours:
        os.environ[SHARE_KEYS] = "1"
    try:
        yield cache
    finally:
        if is_ours:
            os.environ.pop(SHARE_KEYS, None)


log = logging.getLogger(__name__)

# Two begin alike, and all differ in length.
TRIAL_ENDINGS = (
    "A cow is 2 up, and a tree is 3 left of the water. It is night.",
    "A cow is 2 up, and a zombie.",
    "Day.",
)


class Shortcuts(NamedTuple):
    batches: bool = False  # padded on the right, which a causal model never reads
    shares_tokens: bool = False  # what prompts have in common is computed once
    caches_prefix: bool = False


_FASTEST_FIRST = (Shortcuts(True, True, True), Shortcuts(True, False, True), Shortcuts(True, True), Shortcuts(True))
_exact: dict[LabellerConfig, Shortcuts] = {}  # a run loads a model and its untrained twin in turns


def load_labeller(config: LabellerConfig) -> Labeller:
    if config.pooling == "sentence":
        return SentenceLabeller(config)
    labellers: dict[str, Callable[[LabellerConfig], Labeller]] = {
        "decoder": TransformersLabeller,
        "text encoder": TextEncoderLabeller,
        "vision encoder": VisionEncoderLabeller,
    }
    return labellers[kind_of(architecture_of(config), config)](config)


class TransformersLabeller:
    """Equals pooling `hidden_states[layer]` of a plain forward pass, with less work.

    There is no language-model head, and the pass stops at the last wanted layer. A text model also takes whichever
    `Shortcuts` give, on a trial batch, the labels of each prompt alone.
    """

    def __init__(self, config: LabellerConfig) -> None:
        self._config, self._form = config, PromptFormat(config)
        self.model = TorchModel(config, self._form.has_vision)
        self._layers = (config.layer, *config.extra_layers)
        self._batches = ShrinkingBatches(config.batch_size)
        self._prefix = self._form.fixed_tokens()
        # A picture's tokens are all alike, whatever it shows.
        self.shortcuts = Shortcuts(True) if self._form.has_vision else _exact.get(config) or self._try_shortcuts()
        _exact[config] = self.shortcuts

    def label(self, prompts: Sequence[Prompt]) -> Labels:
        encoded = [encode(prompt, self._form) for prompt in prompts]
        if self._config.pool_over == "prompt":
            encoded = [Encoded(row.prompt, [], row.extras) for row in encoded]
        vectors = self._vectors(encoded, self.shortcuts)
        return Labels(vectors[:, 0], {layer: vectors[:, 1 + n] for n, layer in enumerate(self._config.extra_layers)})

    def generate(self, prompts: Sequence[Prompt]) -> list[Generation]:
        def generate_batch(batch: Sequence[Prompt]) -> list[Generation]:
            inputs = collate([encode(prompt, self._form) for prompt in batch], "left")
            rows = self.model.generate(inputs, [prompt.seed(self._config.generation_seed) for prompt in batch])
            return [Generation(self._form.tokenizer.decode(row, skip_special_tokens=True), tuple(row)) for row in rows]

        return (self._batches if self.model.can_pad_on_the_left else ShrinkingBatches(1)).map(generate_batch, prompts)

    def _try_shortcuts(self) -> Shortcuts:
        rows = [self._form.tokens(self._config.fixed_prefix + ending)[: self._form.context] for ending in TRIAL_ENDINGS]
        trial = [
            Encoded(row, [], {}) if self._config.pool_over == "prompt" else Encoded(row[:-2], row[-2:], {})
            for row in rows
        ]
        plain = self._vectors(trial, Shortcuts())
        for shortcuts in _FASTEST_FIRST:
            try:
                if self.model.agree(self._vectors(trial, shortcuts), plain):
                    return shortcuts
            except Exception:  # each architecture fails in its own way
                log.debug("%s can't take %s.", self._config.model, shortcuts, exc_info=True)
        return Shortcuts()

    def _vectors(self, encoded: Sequence[Encoded], shortcuts: Shortcuts) -> np.ndarray:
        """(prompts, layers, width)"""
        vectors = np.empty((len(encoded), len(self._layers), self._config.width), np.float32)
        keys = [row.tokens if shortcuts.shares_tokens else [len(row.tokens)] for row in encoded]
        in_order = sorted(range(len(encoded)), key=keys.__getitem__)
        skips = [self._cached_tokens(row) * shortcuts.caches_prefix for row in encoded]
        batches = self._batches if shortcuts.batches else ShrinkingBatches(1)
        for skip in sorted(set(skips), reverse=True):
            rows = [row for row in in_order if skips[row] == skip]
            vectors[rows] = batches.map(functools.partial(self._pool, skip, shortcuts), [encoded[row] for row in rows])
        return vectors

    def _cached_tokens(self, row: Encoded) -> int:
        length = len(self._prefix)
        return length if length < len(row.prompt) and row.prompt[:length] == self._prefix else 0

    @functools.cached_property
    def _read_prefix(self) -> tuple[Any, torch.Tensor]:
        """Its key-value cache, and the (layers, width) sum of its states."""
        cache = self.model.new_cache()
        states = self.model.states({"input_ids": torch.tensor([self._prefix])}, self._layers, cache)
        return cache, states[:, 0].sum(dim=1)

    def _pool(self, skip: int, shortcuts: Shortcuts, batch: Sequence[Encoded]) -> list[np.ndarray]:
        """(layers, width) for each prompt."""
        inputs = collate(batch, "right", skip)
        if not self._form.has_vision:
            del inputs["attention_mask"]  # causal attention already ignores padding on the right
        spans = [self._config.pooled_span(len(row.prompt), len(row.generated)) for row in batch]
        with (
            continuing(self._read_prefix[0], len(batch), self.model.device) if skip else nullcontext() as cache,
            self._sharing_tokens(skip, batch, spans) if shortcuts.shares_tokens else nullcontext(),
        ):
            states = self.model.states(inputs, self._layers, cache)
        if states.shape[1:] != (*inputs["input_ids"].shape, self._config.width):
            raise refuse_model(
                self._config, f"has states of shape {tuple(states.shape[1:])} inside. Set labeller.layer to -1"
            )
        pooled = []
        for position, span in enumerate(spans):
            total = states[:, position, max(span.start - skip, 0) : span.stop - skip].sum(dim=1)
            if span.start < skip:
                total += self._read_prefix[1]
            pooled.append((total / (span.stop - span.start)).cpu().numpy())
        return pooled

    def _sharing_tokens(
        self, skip: int, batch: Sequence[Encoded], spans: Sequence[slice]
    ) -> AbstractContextManager[None]:
        rows, device = [row.tokens[skip:] for row in batch], self.model.device
        everywhere = Distinct.among(rows, [range(len(row)) for row in rows], device)
        pooled = Distinct.among(rows, [range(span.start - skip, span.stop - skip) for span in spans], device)
        return computing_once(list(self.model.layers)[: max(self._layers)], everywhere, pooled)
