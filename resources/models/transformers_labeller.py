"""Hidden states from a decoder-only language model, through transformers."""

import copy
import inspect
from collections.abc import Sequence
from datetime import datetime
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

from resources.devices import torch_device
from resources.errors import BadInput, one_line
from resources.models.labeller import LabellerConfig, Labels, Prompt
from resources.models.revisions import is_folder

# Some chat templates state today's date, which would change the labels every midnight.
_FIXED_DATE = datetime(2025, 1, 1)


class _LayerReached(Exception):
    """Ends a forward pass early, carrying the states that it was run for."""

    def __init__(self, states: torch.Tensor) -> None:
        self.states = states


def _stop_before(layer: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    raise _LayerReached(args[0] if args else kwargs["hidden_states"])


class TransformersLabeller:
    """Equals pooling `hidden_states[layer]` of a plain forward pass, with less work.

    There is no language-model head, the pass stops at the chosen layer, the fixed prefix is computed once,
    and prompts of similar length share a batch.
    """

    def __init__(self, config: LabellerConfig) -> None:
        self._config, self._device = config, torch_device(config.device)
        self._tokenizer, self._model = _load(config)
        self._model.to(self._device)
        self._context = getattr(self._model.config, "max_position_embeddings", None)
        # transformers renamed this argument during version 5.
        arguments = inspect.signature(self._model.forward).parameters
        self._cache_argument = "cache" if "cache" in arguments else "past_key_values"
        if config.layer < self._model.config.num_hidden_layers:
            _decoder_layers(self._model)[config.layer].register_forward_pre_hook(_stop_before, with_kwargs=True)

        self._prefix = self._fixed_tokens()
        self._prefix_cache = transformers.DynamicCache(config=self._model.config)
        if self._prefix:
            self._require_fit(len(self._prefix))
            self._prefix_sum = self._states([self._prefix], self._prefix_cache)[0].sum(dim=0)

    def label(self, prompts: Sequence[Prompt]) -> Labels:
        tokens = self._tokenize([prompt.text for prompt in prompts])
        self._require_fit(max(map(len, tokens)))
        vectors = np.empty((len(prompts), self._config.width), np.float32)
        by_length = sorted(range(len(tokens)), key=lambda row: len(tokens[row]))
        for cached in (True, False):
            rows = [row for row in by_length if self._continues_prefix(tokens[row]) == cached]
            for start in range(0, len(rows), self._config.batch_size):
                batch = rows[start : start + self._config.batch_size]
                vectors[batch] = self._pool([tokens[row] for row in batch], cached).cpu().numpy()
        return Labels(vectors)

    def _tokenize(self, texts: list[str]) -> list[list[int]]:
        if self._config.chat:
            texts = [
                self._tokenizer.apply_chat_template(
                    [{"role": "user", "content": text}],
                    tokenize=False,
                    add_generation_prompt=True,
                    strftime_now=_FIXED_DATE.strftime,
                )
                for text in texts
            ]
        return self._tokenizer(texts, add_special_tokens=not self._config.chat, verbose=False)["input_ids"]

    def _fixed_tokens(self) -> list[int]:
        """The leading tokens that stay the same whatever follows the fixed prefix."""
        endings = self._tokenize([self._config.fixed_prefix + ending for ending in ("A", "7", " b", "\n(")])
        shared = []
        for candidates in zip(*endings, strict=False):
            if len(set(candidates)) > 1:
                break
            shared.append(candidates[0])
        return shared

    def _continues_prefix(self, tokens: list[int]) -> bool:
        return 0 < len(self._prefix) < len(tokens) and tokens[: len(self._prefix)] == self._prefix

    def _pool(self, batch: list[list[int]], cached: bool) -> torch.Tensor:
        skipped, cache = 0, None
        if cached:
            skipped, cache = len(self._prefix), copy.deepcopy(self._prefix_cache)
            cache.batch_repeat_interleave(len(batch))
        states = self._states([tokens[skipped:] for tokens in batch], cache)
        lengths = torch.tensor([len(tokens) - skipped for tokens in batch], device=self._device)
        if self._config.pooling == "last":
            return states[torch.arange(len(batch)), lengths - 1]
        is_real = torch.arange(states.shape[1], device=self._device) < lengths[:, None]
        total = torch.where(is_real[..., None], states, 0).sum(dim=1)
        return (total + self._prefix_sum if cached else total) / (lengths[:, None] + skipped)

    @torch.no_grad()
    def _states(self, batch: list[list[int]], cache: Any) -> torch.Tensor:
        """(batch, tokens, width) float32. Padding goes on the right, where causal attention ignores it."""
        ids = pad_sequence([torch.tensor(tokens) for tokens in batch], batch_first=True).to(self._device)
        try:
            output = self._model(ids, use_cache=cache is not None, **{self._cache_argument: cache})
        except _LayerReached as reached:
            return reached.states.float()
        return output.last_hidden_state.float()

    def _require_fit(self, tokens: int) -> None:
        if self._context and tokens > self._context:
            raise BadInput(
                f"labeller.template: a prompt has {tokens} tokens, and {self._config.model} reads at most "
                f"{self._context}. Shorten the template, or choose a model with a longer context.",
                field="labeller.template",
            )


def _load(config: LabellerConfig) -> tuple[Any, Any]:
    def refuse(problem: str) -> BadInput:
        return BadInput(f"labeller.model: {config.model} {problem}.", field="labeller.model")

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    source: dict[str, Any] = {"trust_remote_code": False}
    if not is_folder(config.model):
        source["revision"] = config.revision
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(config.model, **source)
        model, loading = transformers.AutoModel.from_pretrained(
            config.model, dtype=config.dtype, use_safetensors=True, output_loading_info=True, **source
        )
    except Exception as error:  # transformers raises many kinds, from many libraries
        raise refuse(f"can't be loaded ({one_line(error)}). Check its files, or choose another") from error
    if missing := sorted(loading["missing_keys"]):
        raise refuse(f"has no weights for {missing[0]}, which would be left random. Choose another model")
    causal = [module.is_causal for module in model.modules() if hasattr(module, "is_causal")]
    if not causal or not all(causal):
        raise refuse("is not a decoder-only language model. Choose one that is")
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # what transformers makes up when the files are absent
        raise refuse("has no tokenizer files. Save the tokenizer beside the weights")
    if config.chat and not tokenizer.chat_template:
        raise BadInput(
            f"labeller.chat: {config.model} has no chat template. Set labeller.chat to false.", field="labeller.chat"
        )
    return tokenizer, model.eval()


def _decoder_layers(model: Any) -> torch.nn.ModuleList:
    count = model.config.num_hidden_layers
    return next(m for m in model.modules() if isinstance(m, torch.nn.ModuleList) and len(m) == count)
