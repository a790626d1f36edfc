"""The `transformers` back end, for language and vision-language models on a CPU or a GPU."""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch

from resources.models.batching import ShrinkingBatches
from resources.models.distinct_tokens import Distinct, computing_once
from resources.models.labeller import Generation, LabellerConfig, Labels, Prompt
from resources.models.prompt_format import PromptFormat
from resources.models.shared_prefix import continuing
from resources.models.torch_inputs import Encoded, collate, encode
from resources.models.torch_model import TorchModel


class TransformersLabeller:
    """Equals pooling `hidden_states[layer]` of a plain forward pass, with less work.

    There is no language-model head, the pass stops at the last wanted layer, a text model reads the fixed prefix
    once, and its prompts that begin alike share a batch, where what they have in common is computed once.
    """

    def __init__(self, config: LabellerConfig) -> None:
        self._config, self._form = config, PromptFormat(config)
        self.model = TorchModel(config, self._form.has_vision)
        self._layers = (config.layer, *config.extra_layers)
        self._batches = ShrinkingBatches(config.batch_size)
        self._prefix = self._form.fixed_tokens()

    def label(self, prompts: Sequence[Prompt]) -> Labels:
        encoded = [encode(prompt, self._form) for prompt in prompts]
        if self._config.pool_over == "prompt":
            encoded = [Encoded(row.prompt, [], row.extras) for row in encoded]
        vectors = np.empty((len(prompts), len(self._layers), self._config.width), np.float32)
        keys = [[len(row.tokens)] if self._form.has_vision else row.tokens for row in encoded]
        in_order = sorted(range(len(encoded)), key=keys.__getitem__)
        for skip in (len(self._prefix), 0) if self._prefix else (0,):
            if rows := [row for row in in_order if self._cached_tokens(encoded[row]) == skip]:
                vectors[rows] = self._batches.map(functools.partial(self._pool, skip), [encoded[row] for row in rows])
        return Labels(vectors[:, 0], {layer: vectors[:, 1 + n] for n, layer in enumerate(self._config.extra_layers)})

    def generate(self, prompts: Sequence[Prompt]) -> list[Generation]:
        def generate_batch(batch: Sequence[Prompt]) -> list[Generation]:
            inputs = collate([encode(prompt, self._form) for prompt in batch], "left")
            rows = self.model.generate(inputs, [prompt.seed(self._config.generation_seed) for prompt in batch])
            return [Generation(self._form.tokenizer.decode(row, skip_special_tokens=True), tuple(row)) for row in rows]

        return self._batches.map(generate_batch, prompts)

    def _cached_tokens(self, row: Encoded) -> int:
        length = len(self._prefix)
        return length if length < len(row.prompt) and row.prompt[:length] == self._prefix else 0

    @functools.cached_property
    def _read_prefix(self) -> tuple[Any, torch.Tensor]:
        """Its key-value cache, and the (layers, width) sum of its states."""
        cache = self.model.new_cache()
        states = self.model.states({"input_ids": torch.tensor([self._prefix])}, self._layers, cache)
        return cache, states[:, 0].sum(dim=1)

    def _pool(self, skip: int, batch: Sequence[Encoded]) -> list[np.ndarray]:
        """(layers, width) for each prompt."""
        inputs = collate(batch, "right", skip)
        if not self._form.has_vision:
            del inputs["attention_mask"]  # causal attention already ignores padding on the right
        spans = [self._config.pooled_span(len(row.prompt), len(row.generated)) for row in batch]
        with (
            continuing(self._read_prefix[0], len(batch), self.model.device) if skip else nullcontext() as cache,
            self._sharing_tokens(skip, batch, spans),
        ):
            states = self.model.states(inputs, self._layers, cache)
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
        if self._form.has_vision:  # a picture's tokens are all alike, whatever it shows
            return nullcontext()
        rows, device = [row.tokens[skip:] for row in batch], self.model.device
        everywhere = Distinct.among(rows, [range(len(row)) for row in rows], device)
        pooled = Distinct.among(rows, [range(span.start - skip, span.stop - skip) for span in spans], device)
        return computing_once(list(self.model.layers)[: max(self._layers)], everywhere, pooled)
