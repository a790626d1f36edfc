"""The `transformers` back end chooses a labeller for each kind of model. The one for decoders is defined here.

A *labeller* turns each prompt into a vector, its *label*, by pooling a model's hidden states over tokens. A prompt is a
*fixed prefix*, which all share, and then a *scene*, which describes one moment of a game. Its *generation* is the
model's reply.

The decoder's labeller has two shortcuts besides batching, and takes each only if a trial's labels stay the same:

- The fixed prefix is read once, and every batch continues from that one key-value cache.
- In a causal model, prompts that begin alike have the same states until they differ. Scenes mostly do, so the layers
  that work on one token at a time, where nearly all the time goes, are given only the distinct ones, and no padding.
"""

import copy
import functools
import logging
import os
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicLayer

from resources.models.architecture import kind_of, load_architecture
from resources.models.batching import ShrinkingBatches
from resources.models.encoder_labellers import SentenceLabeller, TextEncoderLabeller, VisionEncoderLabeller
from resources.models.labeller import Generation, Labeller, LabellerConfig, Labels, Prompt, labels_from_layers
from resources.models.prompt_format import PromptFormat, model_error
from resources.models.torch_model import EncodedPrompt, TorchModel, collate, encode, has_only_full_attention

log = logging.getLogger(__name__)

# The trial's prompts end in these. Two begin alike, and all differ in length.
_TRIAL_ENDINGS = (
    "A cow is 2 up, and a tree is 3 left of the water. It is night.",
    "A cow is 2 up, and a zombie.",
    "Day.",
)

# Given a mask, transformers copies the keys for each head that shares them, unless this variable is set.
_SHARE_KEYS_VARIABLE = "TRANSFORMERS_SDPA_FORCE_GQA"


class Shortcuts(NamedTuple):
    """`Shortcuts` says in which ways a decoder's labels are computed with less work than a pass for each prompt."""

    batches: bool = False  # padded on the right, which a causal model never reads
    shares_tokens: bool = False  # what prompts have in common is computed once
    caches_prefix: bool = False


_FASTEST_FIRST = (
    Shortcuts(batches=True, shares_tokens=True, caches_prefix=True),
    Shortcuts(batches=True, caches_prefix=True),
    Shortcuts(batches=True, shares_tokens=True),
    Shortcuts(batches=True),
)
# Each trial's outcome is kept, since a run may load a model and its untrained copy in turns.
_chosen_shortcuts: dict[LabellerConfig, Shortcuts] = {}


class _CachedPrefix(NamedTuple):
    cache: Any  # of keys and values, for a batch of one
    summed_states: Tensor  # (layers, width), summed over the prefix's tokens


def load_labeller(config: LabellerConfig) -> Labeller:
    """Load a model with the labeller that suits its kind."""
    if config.pooling == "sentence":
        return SentenceLabeller(config)

    kind = kind_of(load_architecture(config), config)
    if kind == "text encoder":
        return TextEncoderLabeller(config)
    if kind == "vision encoder":
        return VisionEncoderLabeller(config)
    return TransformersLabeller(config)


class TransformersLabeller:
    """A `TransformersLabeller` gives what pooling a decoder's `hidden_states[layer]` gives, with less work.

    There is no language-model head, and the pass stops at the last wanted layer. A text model also takes whichever
    `Shortcuts` give, on a trial batch, the labels of each prompt alone.
    """

    def __init__(self, config: LabellerConfig) -> None:
        self._config = config
        self._format = PromptFormat(config)
        self.model = TorchModel(config, self._format.has_vision)
        self._layers = (config.layer, *config.extra_layers)
        self._batches = ShrinkingBatches(config.batch_size)
        self._prefix = self._format.fixed_tokens()

        if config not in _chosen_shortcuts:
            _chosen_shortcuts[config] = self._choose_shortcuts()
        self.shortcuts = _chosen_shortcuts[config]

    def label(self, prompts: Sequence[Prompt]) -> Labels:
        """Return the pooled states of each prompt, with its generation if that is pooled over."""
        encoded = [encode(prompt, self._format) for prompt in prompts]
        if self._config.pool_over == "prompt":  # later tokens don't change earlier states
            encoded = [EncodedPrompt(row.prompt, image_inputs=row.image_inputs) for row in encoded]
        return labels_from_layers(self._vectors(encoded, self.shortcuts), self._config.extra_layers)

    def generate(self, prompts: Sequence[Prompt]) -> list[Generation]:
        """Return what the model writes in reply to each prompt."""
        batches = self._batches if self.model.can_pad_on_the_left else ShrinkingBatches(1)
        return batches.map(self._generate_batch, prompts)

    def _generate_batch(self, prompts: Sequence[Prompt]) -> list[Generation]:
        inputs = collate([encode(prompt, self._format) for prompt in prompts], "left")
        seeds = [prompt.seed(self._config.generation_seed) for prompt in prompts]
        return [
            Generation(self._format.tokenizer.decode(tokens, skip_special_tokens=True), tuple(tokens))
            for tokens in self.model.generate(inputs, seeds)
        ]

    def _choose_shortcuts(self) -> Shortcuts:
        """Return the fastest shortcuts with which the trial's prompts get the labels that they get with none."""
        if self._format.has_vision:  # a picture's tokens are all alike, whatever it shows, so none can be shared
            return Shortcuts(batches=True)

        trial_prompts = [self._trial_prompt(ending) for ending in _TRIAL_ENDINGS]
        expected = self._vectors(trial_prompts, Shortcuts())
        for shortcuts in _FASTEST_FIRST:
            try:
                if self.model.agree_up_to_rounding(self._vectors(trial_prompts, shortcuts), expected):
                    return shortcuts
            except Exception:  # each architecture fails in its own way
                log.debug("%s can't take %s.", self._config.model, shortcuts, exc_info=True)
        return Shortcuts()

    def _trial_prompt(self, ending: str) -> EncodedPrompt:
        tokens = self._format.tokens(self._config.fixed_prefix + ending)[: self._format.context]
        if self._config.pool_over == "prompt":
            return EncodedPrompt(tokens)
        return EncodedPrompt(tokens[:-2], generated=tokens[-2:])

    def _vectors(self, prompts: Sequence[EncodedPrompt], shortcuts: Shortcuts) -> np.ndarray:
        """Return the prompts' pooled states, as (prompts, layers, width) float32."""
        # A batch is made of neighbours in this order: prompts that begin alike, or else that need little padding.
        if shortcuts.shares_tokens:
            order = sorted(range(len(prompts)), key=lambda row: prompts[row].tokens)
        else:
            order = sorted(range(len(prompts)), key=lambda row: len(prompts[row].tokens))

        # Prompts that continue from the cached prefix can't share a batch with those that don't.
        cached_lengths = [self._cached_tokens(prompt, shortcuts) for prompt in prompts]
        batches = self._batches if shortcuts.batches else ShrinkingBatches(1)
        vectors = np.empty((len(prompts), len(self._layers), self._config.width), np.float32)
        for cached_tokens in sorted(set(cached_lengths), reverse=True):
            rows = [row for row in order if cached_lengths[row] == cached_tokens]
            pool_batch = functools.partial(self._pool_batch, cached_tokens=cached_tokens, shortcuts=shortcuts)
            vectors[rows] = batches.map(pool_batch, [prompts[row] for row in rows])
        return vectors

    def _cached_tokens(self, prompt: EncodedPrompt, shortcuts: Shortcuts) -> int:
        """Return how many of a prompt's first tokens are taken from the cache: the whole prefix, or none."""
        if shortcuts.caches_prefix and prompt.goes_on_from(self._prefix):
            return len(self._prefix)
        return 0

    @functools.cached_property
    def _cached_prefix(self) -> _CachedPrefix:
        cache = self.model.new_cache()
        states = self.model.states({"input_ids": torch.tensor([self._prefix])}, self._layers, cache)
        return _CachedPrefix(cache, states[:, 0].sum(dim=1))

    def _pool_batch(self, batch: Sequence[EncodedPrompt], cached_tokens: int, shortcuts: Shortcuts) -> list[np.ndarray]:
        """Return (layers, width) for each prompt: the mean of its states over its pooled span."""
        spans = [self._config.pooled_span(len(prompt.prompt), len(prompt.generated)) for prompt in batch]
        states = self._states_after_cache(batch, spans, cached_tokens, shortcuts)

        means = []
        for row, span in enumerate(spans):
            uncached_span = slice(max(span.start - cached_tokens, 0), span.stop - cached_tokens)
            total = states[:, row, uncached_span].sum(dim=1)
            if span.start < cached_tokens:  # the span begins in the prefix, whose states were summed once
                total += self._cached_prefix.summed_states
            means.append(total / (span.stop - span.start))
        return list(torch.stack(means).cpu().numpy())

    def _states_after_cache(
        self, batch: Sequence[EncodedPrompt], spans: Sequence[slice], cached_tokens: int, shortcuts: Shortcuts
    ) -> Tensor:
        """Return (layers, prompts, tokens, width) for the tokens that follow the cached ones."""
        inputs = collate(batch, "right", cached_tokens)
        if not self._format.has_vision:
            del inputs["attention_mask"]  # causal attention already ignores padding on the right

        with ExitStack() as stack:
            cache = None
            if cached_tokens:
                cache = stack.enter_context(_continuing_from(self._cached_prefix.cache, len(batch), self.model.device))
            if shortcuts.shares_tokens:
                stack.enter_context(self._sharing_tokens(batch, spans, cached_tokens))
            states = self.model.states(inputs, self._layers, cache)

        if states.shape[1:] != (*inputs["input_ids"].shape, self._config.width):
            raise model_error(
                self._config, f"has states of shape {tuple(states.shape[1:])} inside. Set labeller.layer to -1"
            )
        return states

    def _sharing_tokens(
        self, batch: Sequence[EncodedPrompt], spans: Sequence[slice], cached_tokens: int
    ) -> AbstractContextManager[None]:
        rows = [prompt.tokens[cached_tokens:] for prompt in batch]
        all_columns = [range(len(row)) for row in rows]
        pooled_columns = [range(span.start - cached_tokens, span.stop - cached_tokens) for span in spans]
        return _computing_distinct_tokens(
            layers=self.model.layers[: max(self._layers)],
            all_tokens=DistinctTokens.among(rows, all_columns, self.model.device),
            pooled_tokens=DistinctTokens.among(rows, pooled_columns, self.model.device),
        )


@contextmanager
def _continuing_from(prefix_cache: Any, batch_size: int, device: torch.device) -> Iterator[Any]:
    """Yield a cache with which one forward pass continues a batch from one prefix. `prefix_cache` is left as it was."""
    if has_only_full_attention(prefix_cache):
        cache = copy.copy(prefix_cache)
        cache.layers = [_SharedPrefixLayer(layer) for layer in prefix_cache.layers]
    else:  # sliding windows and recurrent layers change what they hold, so each prompt needs a copy
        cache = copy.deepcopy(prefix_cache)
        cache.reorder_cache(torch.zeros(batch_size, dtype=torch.long, device=device))

    # Only a GPU's kernels need the copies of the keys.
    sets_variable = device.type == "cpu" and _SHARE_KEYS_VARIABLE not in os.environ
    if sets_variable:
        os.environ[_SHARE_KEYS_VARIABLE] = "1"
    try:
        yield cache
    finally:
        if sets_variable:
            os.environ.pop(_SHARE_KEYS_VARIABLE, None)


class _SharedPrefixLayer(DynamicLayer):
    """A `_SharedPrefixLayer` is one layer of a cache, which puts one prefix before every prompt of a batch.

    It keeps nothing of the batch, so only one layer's keys and values are in memory at a time.
    """

    def __init__(self, prefix_layer: DynamicLayer) -> None:
        vars(self).update(vars(prefix_layer))

    def update(self, key_states: Tensor, value_states: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return _prepend(self.keys, key_states), _prepend(self.values, value_states)


def _prepend(prefix: Any, batch: Tensor) -> Tensor:
    """Put a (1, heads, tokens, width) prefix before each row of a (prompts, heads, tokens, width) batch."""
    return torch.cat([prefix.expand(len(batch), -1, -1, -1), batch], dim=2)


class DistinctTokens(NamedTuple):
    """`DistinctTokens` picks, from a padded (prompts, tokens) batch, one token for each state that must be computed.

    Two tokens have the same state if they, and all the tokens before them, are the same.
    """

    positions: Tensor  # (distinct,) the tokens to compute, counted along the batch row by row
    sources: Tensor  # (prompts, tokens) which of those each token equals; any, where it doesn't matter

    @classmethod
    def among(cls, rows: Sequence[Sequence[int]], wanted: Sequence[range], device: torch.device) -> Self:
        """Find the distinct tokens in rows of token ids. `wanted` has the columns that matter in each row."""
        width = max(map(len, rows))
        # Each distinct sequence of tokens gets an id, under the id of all but its last token, and that token.
        sequence_ids: dict[tuple[int, int], int] = {}
        source_of_sequence: dict[int, int] = {}
        positions: list[int] = []
        sources = [[0] * width for _ in rows]

        for row, tokens in enumerate(rows):
            sequence_id = -1  # of the empty sequence
            for column, token in enumerate(tokens):
                sequence_id = sequence_ids.setdefault((sequence_id, token), len(sequence_ids))
                if column not in wanted[row]:
                    continue
                if sequence_id not in source_of_sequence:
                    source_of_sequence[sequence_id] = len(positions)
                    positions.append(row * width + column)
                sources[row][column] = source_of_sequence[sequence_id]
        return cls(torch.tensor(positions, device=device), torch.tensor(sources, device=device))


@contextmanager
def _computing_distinct_tokens(
    layers: Sequence[nn.Module], all_tokens: DistinctTokens, pooled_tokens: DistinctTokens
) -> Iterator[None]:
    """Within the block, have the layers' linear maps and feed-forward blocks compute only the distinct tokens.

    No token reads the output of the last layer's feed-forward block, so that is needed only for the `pooled_tokens`.
    """
    with ExitStack() as hooks:
        for layer in layers:
            for name, part in layer.named_children():
                if name == "mlp" and _treats_tokens_separately(part):
                    _restrict_to(pooled_tokens if layer is layers[-1] else all_tokens, part, hooks)
                    continue
                for module in part.modules():
                    if type(module) is nn.Linear:
                        _restrict_to(all_tokens, module, hooks)
        yield


def _treats_tokens_separately(feed_forward: nn.Module) -> bool:
    """Say whether a block has linear maps and activations alone, with no router and no convolution over tokens."""
    return all(type(part) is nn.Linear or not list(part.parameters()) for part in feed_forward.children())


def _restrict_to(distinct: DistinctTokens, module: nn.Module, hooks: ExitStack) -> None:
    """Add hooks that give a module only the distinct tokens, and spread its output back over the batch.

    A call whose input is not (prompts, tokens, width) is left alone.
    """
    is_restricted = False

    def gather(_module: nn.Module, inputs: tuple[Any, ...]) -> tuple[Tensor] | None:
        nonlocal is_restricted
        is_restricted = len(inputs) == 1 and inputs[0].shape[:-1] == distinct.sources.shape
        if not is_restricted:
            return None
        distinct_inputs = inputs[0].flatten(0, 1).index_select(0, distinct.positions)
        return (distinct_inputs[None],)  # as a batch of one

    def scatter(_module: nn.Module, _inputs: Any, output: Tensor) -> Tensor | None:
        return nn.functional.embedding(distinct.sources, output[0]) if is_restricted else None

    hooks.enter_context(module.register_forward_pre_hook(gather))
    hooks.enter_context(module.register_forward_hook(scatter))
