"""The vector that sentence-transformers gives, from that library's own modules."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError

from resources.models.batching import TO_FIND_EQUAL_LENGTHS, ShrinkingBatches, of_equal_lengths
from resources.models.labeller import LabellerConfig, Labels, Prompt
from resources.models.prompt_format import loading, refuse_model, require_fit, source_of
from resources.models.revisions import is_folder, where_from
from resources.runtime.devices import torch_device


class SentenceLabeller:
    """A prompt that the library would cut is refused, since its end is the scene."""

    batches_at_once = TO_FIND_EQUAL_LENGTHS

    def __init__(self, config: LabellerConfig) -> None:
        self._config, self._batches = config, ShrinkingBatches(config.batch_size)
        model = _load(config)
        if (width := model.get_embedding_dimension()) != config.width:
            raise refuse_model(config, f"cuts its vector from {config.width} to {width}. Set labeller.pooling to mean")
        if config.random_weights is not None:
            _forget_training(model, config.random_weights)
        self._model = model.to(torch_device(config.device)).eval()
        self._opening = model.prompts.get(model.default_prompt_name) or None

    def label(self, prompts: Sequence[Prompt]) -> Labels:
        texts = [prompt.text for prompt in prompts]
        tokens = self._model.tokenizer([(self._opening or "") + text for text in texts], verbose=False)["input_ids"]
        require_fit(self._config, max(map(len, tokens)), self._model.max_seq_length)
        vectors = np.empty((len(prompts), self._config.width), np.float32)
        for rows in of_equal_lengths(tokens):
            vectors[rows] = self._batches.map(self._label, [texts[row] for row in rows])
        return Labels(vectors)

    @torch.inference_mode()
    def _label(self, texts: Sequence[str]) -> list[np.ndarray]:
        features = self._model.preprocess(list(texts), prompt=self._opening)
        features = {name: own.to(self._model.device) if torch.is_tensor(own) else own for name, own in features.items()}
        return list(self._model(features)["sentence_embedding"].float().cpu().numpy())


def sentence_width(config: LabellerConfig) -> int | None:
    """From its modules' settings, without its weights. None unless it is one of that library's models."""
    for module in reversed(_read(config, "modules.json") or []):
        own = _read(config, f"{module['path']}/config.json") if module["path"] else None
        if width := (own or {}).get("out_features"):
            return width
        if module["type"].endswith(".Pooling"):
            from sentence_transformers.sentence_transformer.modules import Pooling  # slow to import

            pooling = Pooling.load(config.model, module["path"], **where_from(config.model, config.revision))
            return pooling.get_embedding_dimension()
    return None


def _read(config: LabellerConfig, name: str) -> Any:
    path = Path(config.model, name)
    try:
        if not is_folder(config.model):
            path = Path(hf_hub_download(config.model, name, **where_from(config.model, config.revision)))
        return json.loads(path.read_bytes())
    except (EntryNotFoundError, FileNotFoundError):
        return None


def _load(config: LabellerConfig) -> Any:
    from sentence_transformers import SentenceTransformer  # slow to import

    with loading(config):
        options = {"dtype": config.dtype, "use_safetensors": True}
        return SentenceTransformer(config.model, device="cpu", model_kwargs=options, **source_of(config))


def _forget_training(model: Any, seed: int) -> None:
    """In its transformer, and in any layers that follow the pooling."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        body = model.transformers_model
        body.load_state_dict(type(body)(body.config).state_dict())
        for part in (part for module in list(model)[1:] for part in module.modules()):
            getattr(part, "reset_parameters", lambda: None)()
