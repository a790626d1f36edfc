"""Loading a transformers model, reading its layers, and generating with it."""

import inspect
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import Any

import torch
import transformers

from resources.errors import CraftlineError
from resources.models.labeller import LabellerConfig
from resources.models.prompt_format import explain_load_failure, refuse_model, source_of
from resources.runtime.devices import torch_device


class _StopForward(Exception):
    """Ends a forward pass once the last wanted layer has run."""


class TorchModel:
    def __init__(self, config: LabellerConfig, has_vision: bool) -> None:
        self._config, self.device = config, torch_device(config.device)
        self._model = _load(config, has_vision).to(self.device)
        self._body = self._model.base_model  # without the language-model head
        decoder = self._body.get_decoder() if has_vision else self._body
        count = self._model.config.get_text_config().num_hidden_layers
        self.layers = next(m for m in decoder.modules() if isinstance(m, torch.nn.ModuleList) and len(m) == count)
        causal = [module.is_causal for module in self.layers.modules() if hasattr(module, "is_causal")]
        if not causal or not all(causal):
            raise refuse_model(config, "is not a decoder-only language model. Choose one that is")
        # transformers renamed this argument during version 5.
        self.cache_argument = (
            "cache" if "cache" in inspect.signature(self._body.forward).parameters else "past_key_values"
        )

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
        found: dict[int, torch.Tensor] = {}

        def keep(layer: int, states: Any) -> None:
            found[layer] = (states[0] if isinstance(states, tuple) else states).to(torch.float32, copy=True)
            if layer == max(wanted):
                raise _StopForward

        with ExitStack() as hooks, suppress(_StopForward):
            for k in wanted:
                if k == 0:
                    hooks.enter_context(self.layers[0].register_forward_pre_hook(lambda _, args: keep(0, args)))
                elif k < len(self.layers):
                    hooks.enter_context(self.layers[k - 1].register_forward_hook(lambda _, __, out, k=k: keep(k, out)))
            caching = {"use_cache": cache is not None, self.cache_argument: cache}
            keep(len(self.layers), self._body(**self._on_device(inputs), **caching).last_hidden_state)
        return torch.stack([found[layer] for layer in wanted])

    @torch.no_grad()
    def generate(
        self, inputs: Mapping[str, torch.Tensor], seeds: Sequence[int], limits: Sequence[Any] = (), **options: Any
    ) -> list[list[int]]:
        """From left-padded prompts. Each result stops after its first end token. `limits` are logits processors."""
        sampler = _Sampler(self._config.temperature, seeds, self._config.section)
        choose = transformers.LogitsProcessorList([*limits, sampler])
        output = self._model.generate(**self._on_device(inputs), logits_processor=choose, **options)
        rows = output[:, inputs["input_ids"].shape[1] :].tolist()
        return [row[: next((i + 1 for i, token in enumerate(row) if token in self.end_tokens), None)] for row in rows]

    def _on_device(self, inputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        dtype = self._model.dtype
        return {name: t.to(self.device, dtype if t.is_floating_point() else t.dtype) for name, t in inputs.items()}


class _Sampler(transformers.LogitsProcessor):
    """Turns greedy decoding into sampling by Gumbel-max, with a stream for each row, so batches don't matter."""

    def __init__(self, temperature: float, seeds: Sequence[int], section: str = "labeller") -> None:
        self._temperature, self._section = temperature, section
        self._generators = [torch.Generator().manual_seed(seed) for seed in seeds]

    def __call__(self, input_ids: torch.Tensor, scores: torch.Tensor) -> Any:
        if scores.isnan().any():
            raise CraftlineError(f"The model gave NaN while generating. Check its weights and {self._section}.dtype.")
        if not self._temperature:
            return scores
        waits = torch.stack([torch.empty(scores.shape[1]).exponential_(generator=g) for g in self._generators])
        return scores / self._temperature - waits.log().to(scores.device)


def _placeholders(architecture: Any) -> list[int]:
    """Tokens that stand for a picture. An untrained model would write them, and then fail to read its own reply."""
    tokens = (getattr(architecture, f"{kind}_token_id", None) for kind in ("image", "video"))
    return [token for token in tokens if token is not None]


def _load(config: LabellerConfig, has_vision: bool) -> Any:
    loader: Any = transformers.AutoModel
    if has_vision:
        loader = transformers.AutoModelForImageTextToText
    elif config.generate_tokens:
        loader = transformers.AutoModelForCausalLM
    try:
        if config.random_weights is not None:
            return _untrained(loader, config, config.random_weights)
        model, loading = loader.from_pretrained(
            config.model, dtype=config.dtype, use_safetensors=True, output_loading_info=True, **source_of(config)
        )
    except Exception as error:  # transformers raises many kinds, from many libraries
        raise explain_load_failure(config, error) from error
    if missing := sorted(loading["missing_keys"]):
        raise refuse_model(config, f"has no weights for {missing[0]}, which would be left random. Choose another model")
    return model.eval()


def _untrained(loader: Any, config: LabellerConfig, seed: int) -> Any:
    """As its own training would have started. Drawn on the CPU, so that every device gets the same weights."""
    architecture = transformers.AutoConfig.from_pretrained(config.model, **source_of(config))
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        return loader.from_config(architecture, dtype=config.dtype, trust_remote_code=config.trust_remote_code).eval()
