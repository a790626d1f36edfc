"""The `transformers` back end for encoders of text, and of images."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from PIL import Image
from torch import Tensor

from resources.models.architecture import architecture_of, encoder_in, encoder_loader, lacks_weights, load_model
from resources.models.batching import TO_FIND_EQUAL_LENGTHS, ShrinkingBatches, of_equal_lengths
from resources.models.labeller import LabellerConfig, Labels, Prompt
from resources.models.prompt_format import PromptFormat, loading, refuse_model, require_fit, source_of
from resources.models.revisions import is_folder, where_from
from resources.models.torch_model import ROUNDING
from resources.models.traits import Kind
from resources.runtime.devices import torch_device

# The vector that sentence-transformers gives, from that library's own modules.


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


class _EncoderLabeller:
    def __init__(self, config: LabellerConfig, kind: Kind, example: Mapping[str, Tensor]) -> None:
        self._config, self._device = config, torch_device(config.device)
        self._layers, self._batches = (config.layer, *config.extra_layers), ShrinkingBatches(config.batch_size)
        model, missing = load_model(encoder_loader(architecture_of(config)), config)
        self._encoder, self._dtype = encoder_in(model, kind, config).to(self._device), model.dtype
        # A checkpoint may lack a head that is never run. One that is run turns the result to NaN.
        for name, tensor in model.state_dict().items():
            if name in missing and tensor.is_floating_point():
                tensor.fill_(torch.nan)
        first = self._states(example)
        if missing and not first.isfinite().all():
            raise lacks_weights(config, missing[0])
        if (first - self._states(example)).norm() > ROUNDING[config.dtype] * first.norm():
            raise refuse_model(config, "gives other states each time that it reads one prompt. Choose another")

    @torch.no_grad()
    def _states(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """(prompts, layers, width), pooled."""
        on_device = {
            n: t.to(self._device, self._dtype if t.is_floating_point() else t.dtype) for n, t in inputs.items()
        }
        output = self._encoder(**on_device, output_hidden_states=True)
        layers = (*output.hidden_states[:-1], output.last_hidden_state)
        wanted = [token_states(layers[layer]).float() for layer in self._layers]
        return torch.stack([own[:, self._config.pooled_span(own.shape[1], 0)].mean(dim=1) for own in wanted], dim=1)

    def _labels(self, vectors: np.ndarray) -> Labels:
        return Labels(vectors[:, 0], {layer: vectors[:, 1 + n] for n, layer in enumerate(self._config.extra_layers)})


class TextEncoderLabeller(_EncoderLabeller):
    """Only prompts of one length share a batch. Padding would be wasted work, and some encoders can't ignore it."""

    batches_at_once = TO_FIND_EQUAL_LENGTHS

    def __init__(self, config: LabellerConfig) -> None:
        self._form = PromptFormat(config, "text encoder")
        super().__init__(config, "text encoder", {"input_ids": torch.tensor([self._form.tokens("A first prompt.")])})

    def label(self, prompts: Sequence[Prompt]) -> Labels:
        tokens = [self._form.tokens(prompt.text) for prompt in prompts]
        self._form.require_fit(max(map(len, tokens)))
        vectors = np.empty((len(prompts), len(self._layers), self._config.width), np.float32)
        for rows in of_equal_lengths(tokens):
            vectors[rows] = self._batches.map(self._label, [tokens[row] for row in rows])
        return self._labels(vectors)

    def _label(self, batch: Sequence[list[int]]) -> list[np.ndarray]:
        return list(self._states({"input_ids": torch.tensor(batch)}).cpu().numpy())


class VisionEncoderLabeller(_EncoderLabeller):
    """It sees the frame as its own processor prepares it, and no text."""

    def __init__(self, config: LabellerConfig) -> None:
        self._processor = load_image_processor(config)
        super().__init__(config, "vision encoder", self._inputs([np.zeros((64, 64, 3), np.uint8)]))

    def label(self, prompts: Sequence[Prompt]) -> Labels:
        return self._labels(np.stack(self._batches.map(self._label, [prompt.image for prompt in prompts])))

    def _label(self, frames: Sequence[Any]) -> list[np.ndarray]:
        return list(self._states(self._inputs(frames)).cpu().numpy())

    def _inputs(self, frames: Sequence[np.ndarray]) -> Mapping[str, Tensor]:
        return self._processor(images=list(map(Image.fromarray, frames)), return_tensors="pt")


def load_image_processor(config: LabellerConfig) -> Any:
    with loading(config):
        return transformers.AutoImageProcessor.from_pretrained(config.model, **source_of(config))


def token_states(states: Tensor) -> Tensor:
    """(N, tokens, width). A convolutional network's tokens are the places of its feature map."""
    return states.flatten(2).transpose(1, 2) if states.ndim == 4 else states
