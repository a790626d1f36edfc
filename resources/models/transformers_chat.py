"""The `transformers` chat back end reads the fixed prefix once, and holds each reply to its choices or JSON schema.

The *fixed prefix* is the text that every prompt starts with. Its key-value cache is computed once, and copied for each
batch.
"""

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
from torch import Tensor

from resources.errors import CraftlineError
from resources.models.batching import ShrinkingBatches
from resources.models.chat_model import Question, Reply
from resources.models.labeller import LabellerConfig
from resources.models.local_replies import Draft, replies_with_answers
from resources.models.prompt_format import PromptFormat
from resources.models.torch_model import EncodedPrompt, TorchModel, collate, encode, has_only_full_attention

# JSON may be spaced in only one way, so that a weak model can't pad its reply for ever.
_JSON_SPACING: Any = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


class TransformersChatModel:
    """A `TransformersChatModel` answers questions with a decoder that is loaded in this process."""

    def __init__(self, config: LabellerConfig) -> None:
        self._may_think = config.may_think
        self._format = PromptFormat(config)
        self._model = TorchModel(config, self._format.has_vision)
        batch_size = config.batch_size if self._model.can_pad_on_the_left else 1
        self._batches = ShrinkingBatches(batch_size, config.section)

        # Padding goes between the prefix and the rest, which would shift a sliding window.
        can_cache_prefix = self._model.can_pad_on_the_left and has_only_full_attention(self._model.new_cache())
        self._prefix = self._format.fixed_tokens() if can_cache_prefix else []

    def reply(self, questions: Sequence[Question]) -> list[Reply]:
        """Return the model's reply to each question."""
        return replies_with_answers(questions, self._format, self._write, may_think=self._may_think)

    def _write(self, questions: Sequence[Question], prompt_format: PromptFormat) -> list[Draft]:
        return self._batches.map(functools.partial(self._write_batch, prompt_format=prompt_format), questions)

    def _write_batch(self, questions: Sequence[Question], prompt_format: PromptFormat) -> list[Draft]:
        prompts = [encode(question.prompt, prompt_format) for question in questions]
        token_limits = [1 if question.wants_probabilities else question.max_tokens for question in questions]

        options: dict[str, Any] = {"max_new_tokens": max(token_limits)}
        if self._prefix and all(prompt.goes_on_from(self._prefix) for prompt in prompts):
            inputs = self._pad_after_prefix(prompts)
            cache = copy.deepcopy(self._prefix_cache)
            cache.batch_repeat_interleave(len(prompts))
            options[self._model.cache_argument] = cache
        else:
            inputs = collate(prompts, "left")

        reply_start = inputs["input_ids"].shape[1]
        choices = [self._tokenise_choices(question) for question in questions]
        choice_constraint = _ChoiceConstraint(choices, reply_start)
        constraints: list[Any] = [choice_constraint]
        schemas = [question.schema for question in questions]
        if any(schemas):
            constraints.append(_SchemaConstraint(self._grammar_tokenizer, schemas, reply_start))

        generated = self._model.generate(inputs, [question.seed for question in questions], constraints, **options)
        drafts = []
        for row, question in enumerate(questions):
            tokens = generated[row][: token_limits[row]]
            probabilities = choice_constraint.probabilities[row] if question.wants_probabilities else ()
            reply = Reply(self._decode(tokens), len(prompts[row].prompt) + len(tokens), probabilities)
            drafts.append(Draft(reply, is_cut_off=tokens[-1] not in self._model.end_tokens))
        return drafts

    def _pad_after_prefix(self, prompts: Sequence[EncodedPrompt]) -> dict[str, Tensor]:
        """Collate prompts with their padding after the prefix, so that the prefix lies where its cache has it."""
        prefixes = collate([EncodedPrompt(self._prefix)] * len(prompts), "left")
        endings = collate([EncodedPrompt(prompt.prompt[len(self._prefix) :]) for prompt in prompts], "left")
        return {name: torch.cat([prefixes[name], endings[name]], dim=1) for name in endings}

    def _tokenise_choices(self, question: Question) -> list[list[int]]:
        """Return the tokens that spell each choice and then end the reply."""
        return [
            [*self._format.tokenizer(choice, add_special_tokens=False)["input_ids"], self._model.end_tokens[0]]
            for choice in question.choices
        ]

    def _decode(self, tokens: list[int]) -> str:
        text_tokens = [token for token in tokens if token not in self._model.end_tokens]  # which need not be special
        return self._format.tokenizer.decode(text_tokens, skip_special_tokens=True)

    @functools.cached_property
    def _prefix_cache(self) -> Any:
        """The key-value cache holds the fixed prefix, for a batch of one."""
        cache = self._model.new_cache()
        last_layer = len(self._model.layers)
        self._model.states({"input_ids": torch.tensor([self._prefix])}, [last_layer], cache)
        return cache

    @functools.cached_property
    def _grammar_tokenizer(self) -> llguidance.LLTokenizer:
        vocabulary_size = self._format.model_config.get_text_config().vocab_size
        return llguidance.hf.from_tokenizer(self._format.tokenizer, vocabulary_size, self._model.end_tokens)


class _ChoiceConstraint(transformers.LogitsProcessor):
    """A `_ChoiceConstraint` allows only the tokens that go on to spell one of a row's choices.

    `choices` has the tokens of each choice of each row. A row without any is free.
    """

    def __init__(self, choices: Sequence[list[list[int]]], reply_start: int) -> None:
        self._choices = choices
        self._reply_start = reply_start
        self.probabilities: list[tuple[float, ...]] = []  # for each row, of its choices' first tokens

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        penalties = torch.zeros_like(scores)
        for row, written in enumerate(input_ids[:, self._reply_start :].tolist()):
            position = len(written)
            allowed_tokens = [
                choice[position]
                for choice in self._choices[row]
                if len(choice) > position and choice[:position] == written
            ]
            if allowed_tokens:
                penalties[row] = -torch.inf
                penalties[row, allowed_tokens] = 0
            if position == 0:
                self.probabilities.append(tuple(scores[row, allowed_tokens].double().softmax(0).tolist()))
        return scores + penalties


class _SchemaConstraint(transformers.LogitsProcessor):
    """A `_SchemaConstraint` allows only the tokens that keep a row's JSON within its schema, if it has one."""

    def __init__(
        self, tokenizer: llguidance.LLTokenizer, schemas: Sequence[dict[str, Any] | None], reply_start: int
    ) -> None:
        self._reply_start = reply_start
        self._matchers: dict[int, llguidance.LLMatcher] = {}  # by row
        for row, schema in enumerate(schemas):
            if schema:
                grammar = llguidance.LLMatcher.grammar_from_json_schema(schema, _JSON_SPACING)
                self._matchers[row] = llguidance.LLMatcher(tokenizer, grammar)

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Any:
        has_written = input_ids.shape[1] > self._reply_start
        allowed = llguidance.numpy.allocate_token_bitmask(*scores.shape)
        for row, matcher in self._matchers.items():
            if has_written and not matcher.is_stopped():
                matcher.consume_token(int(input_ids[row, -1]))
            llguidance.numpy.fill_next_token_bitmask(matcher, allowed, row)
            if matcher.is_error():
                raise CraftlineError(f"The reply could not be held to its schema ({matcher.get_error()}).")

        penalties = np.zeros(scores.shape, np.float32)
        llguidance.numpy.apply_token_bitmask_inplace(penalties, allowed)
        return scores + torch.from_numpy(penalties).to(scores.device)
