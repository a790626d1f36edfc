"""Replies from a transformers model, which reads the fixed prefix once."""

import copy
import functools
from collections.abc import Sequence
from typing import Any

import llguidance
import llguidance.hf
import llguidance.numpy
import numpy as np
import torch
import transformers
from transformers.cache_utils import DynamicLayer

from resources.errors import CraftlineError
from resources.models.batching import ShrinkingBatches
from resources.models.chat_model import Question, Reply
from resources.models.labeller import LabellerConfig
from resources.models.prompt_format import PromptFormat
from resources.models.torch_model import Encoded, TorchModel, collate, encode

# Logits processors that hold a transformers model to a question's choices, or to its JSON schema.


# One way to space it, so that a weak model can't pad its reply for ever.
_SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class ChoiceConstraint(transformers.LogitsProcessor):
    """Allows only the tokens that go on to spell one of a row's choices."""

    def __init__(self, choices: Sequence[list[list[int]]], start: int) -> None:
        self._choices, self._start = choices, start
        self.probabilities: list[tuple[float, ...]] = []  # for each row, of its choices' first tokens

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> Any:
        penalties = torch.zeros_like(scores)
        for row, written in enumerate(input_ids[:, self._start :].tolist()):
            done = len(written)
            if following := [own[done] for own in self._choices[row] if own[:done] == written and len(own) > done]:
                penalties[row] = -torch.inf
                penalties[row, following] = 0
            if not done:
                self.probabilities.append(tuple(scores[row, following].double().softmax(0).tolist()))
        return scores + penalties


class SchemaConstraint(transformers.LogitsProcessor):
    """Allows only the tokens that keep a row's JSON within its schema. A row without one is free."""

    def __init__(self, tokenizer: llguidance.LLTokenizer, schemas: Sequence[dict[str, Any] | None], start: int) -> None:
        self._start = start
        self._matchers = {
            row: llguidance.LLMatcher(tokenizer, llguidance.LLMatcher.grammar_from_json_schema(schema, _SPACING))
            for row, schema in enumerate(schemas)
            if schema
        }

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> Any:
        mask = llguidance.numpy.allocate_token_bitmask(*scores.shape)
        for row, matcher in self._matchers.items():
            if input_ids.shape[1] > self._start and not matcher.is_stopped():
                matcher.consume_token(int(input_ids[row, -1]))
            llguidance.numpy.fill_next_token_bitmask(matcher, mask, row)
            if matcher.is_error():
                raise CraftlineError(f"The reply could not be held to its schema ({matcher.get_error()}).")
        penalties = np.zeros(scores.shape, np.float32)
        llguidance.numpy.apply_token_bitmask_inplace(penalties, mask)
        return scores + torch.from_numpy(penalties).to(scores.device)


class TransformersChatModel:
    def __init__(self, config: LabellerConfig) -> None:
        self._form = PromptFormat(config)
        self._model = TorchModel(config, self._form.has_vision)
        self._batches = ShrinkingBatches(config.batch_size if self._model.can_pad_on_the_left else 1, config.section)
        # Padding goes between the prefix and the rest, which would shift a sliding window.
        can_continue = self._model.can_pad_on_the_left and all(
            type(layer) is DynamicLayer for layer in self._model.new_cache().layers
        )
        self._prefix = self._form.fixed_tokens() if can_continue else []

    def reply(self, questions: Sequence[Question]) -> list[Reply]:
        return self._batches.map(self._reply, questions)

    def _reply(self, questions: Sequence[Question]) -> list[Reply]:
        rows = [encode(question.prompt, self._form) for question in questions]
        skip = len(self._prefix)
        lengths = [1 if question.wants_probabilities else question.max_tokens for question in questions]
        options: dict[str, Any] = {"max_new_tokens": max(lengths)}
        if skip and all(row.prompt[:skip] == self._prefix and len(row.prompt) > skip for row in rows):
            own = collate([Encoded(row.prompt[skip:], [], {}) for row in rows], "left")
            shared = collate([Encoded(self._prefix, [], {})] * len(rows), "left")
            inputs = {name: torch.cat([shared[name], own[name]], dim=1) for name in own}
            (cache := copy.deepcopy(self._read_prefix)).batch_repeat_interleave(len(rows))
            options[self._model.cache_argument] = cache
        else:
            inputs = collate(rows, "left")
        start = inputs["input_ids"].shape[1]
        chosen = ChoiceConstraint([list(map(self._spelled, question.choices)) for question in questions], start)
        limits: list[Any] = [chosen]
        if any(schemas := [question.schema for question in questions]):
            limits.append(SchemaConstraint(self._grammar_tokenizer, schemas, start))
        written = self._model.generate(inputs, [question.seed for question in questions], limits, **options)
        said = [tokens[:length] for tokens, length in zip(written, lengths, strict=True)]
        return [
            Reply(self._text(own), len(row.prompt) + len(own), probabilities if question.wants_probabilities else ())
            for question, row, own, probabilities in zip(questions, rows, said, chosen.probabilities, strict=True)
        ]

    def _text(self, tokens: list[int]) -> str:
        said = [token for token in tokens if token not in self._model.end_tokens]  # which need not be special
        return self._form.tokenizer.decode(said, skip_special_tokens=True)

    def _spelled(self, choice: str) -> list[int]:
        return [*self._form.tokenizer(choice, add_special_tokens=False)["input_ids"], self._model.end_tokens[0]]

    @functools.cached_property
    def _read_prefix(self) -> Any:
        cache = self._model.new_cache()
        self._model.states({"input_ids": torch.tensor([self._prefix])}, [len(self._model.layers)], cache)
        return cache

    @functools.cached_property
    def _grammar_tokenizer(self) -> llguidance.LLTokenizer:
        size = self._form.model_config.get_text_config().vocab_size
        return llguidance.hf.from_tokenizer(self._form.tokenizer, size, self._model.end_tokens)
