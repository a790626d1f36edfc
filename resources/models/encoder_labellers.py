"""These are the `transformers` back end's labellers for encoders: of text, of images, and of sentence-transformers.

A *labeller* turns each prompt into a vector, its *label*, by pooling a model's hidden states over tokens. A prompt
describes one moment of a game, as text or as a frame.
"""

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

from resources.models.architecture import (
    encoder_auto_class,
    encoder_in,
    load_architecture,
    load_model,
    missing_weights_error,
)
from resources.models.batching import BATCHES_TO_FIND_EQUAL_LENGTHS, ShrinkingBatches, group_by_length
from resources.models.labeller import LabellerConfig, Labels, Prompt, labels_from_layers
from resources.models.prompt_format import (
    PromptFormat,
    explaining_load_failures,
    model_error,
    pretrained_options,
    require_fit,
)
from resources.models.revisions import hub_options, is_folder
from resources.models.torch_model import ROUNDING_TOLERANCE, to_device
from resources.models.traits import Kind
from resources.runtime.devices import move_to_device, torch_device, true_float32


class _EncoderLabeller:
    """An `_EncoderLabeller` loads an encoder, tries it on `example_inputs`, and pools its states."""

    def __init__(self, config: LabellerConfig, kind: Kind, example_inputs: Mapping[str, Tensor]) -> None:
        self._config = config
        self._device = torch_device(config.device)
        self._layers = (config.layer, *config.extra_layers)
        self._batches = ShrinkingBatches(config.batch_size)

        model, missing_weights = load_model(encoder_auto_class(load_architecture(config)), config)
        self._encoder = move_to_device(encoder_in(model, kind, config), config.device)
        self._dtype = model.dtype

        # A checkpoint may lack a head that is never run. One that is run turns the result to NaN.
        for name, tensor in model.state_dict().items():
            if name in missing_weights and tensor.is_floating_point():
                tensor.fill_(torch.nan)
        first_try = self._pooled_states(example_inputs)
        if missing_weights and not first_try.isfinite().all():
            raise missing_weights_error(config, missing_weights[0])

        second_try = self._pooled_states(example_inputs)
        if (first_try - second_try).norm() > ROUNDING_TOLERANCE[config.dtype] * first_try.norm():
            raise model_error(config, "gives other states each time that it reads one prompt. Choose another")

    @torch.no_grad()
    @true_float32()
    def _pooled_states(self, inputs: Mapping[str, Tensor]) -> Tensor:
        """Run the encoder on a batch, and return (prompts, layers, width) float32."""
        output = self._encoder(**to_device(inputs, self._device, self._dtype), output_hidden_states=True)
        states_by_layer = layer_states(output)

        pooled = []
        for layer in self._layers:
            states = as_token_states(states_by_layer[layer]).float()
            span = self._config.pooled_span(prompt_tokens=states.shape[1], generated_tokens=0)
            pooled.append(states[:, span].mean(dim=1))
        return torch.stack(pooled, dim=1)


class TextEncoderLabeller(_EncoderLabeller):
    """A `TextEncoderLabeller` labels prompts with an encoder such as BERT or T5.

    Only prompts of one length share a batch. Padding would be wasted work, and some encoders can't ignore it.
    """

    batches_at_once = BATCHES_TO_FIND_EQUAL_LENGTHS  # the caller gives `label` this many batches' worth of prompts

    def __init__(self, config: LabellerConfig) -> None:
        self._format = PromptFormat(config, "text encoder")
        example_inputs = {"input_ids": torch.tensor([self._format.tokens("A first prompt.")])}
        super().__init__(config, "text encoder", example_inputs)

    def label(self, prompts: Sequence[Prompt]) -> Labels:
        """Return the pooled states of each prompt's text."""
        tokens = [self._format.tokens(prompt.text) for prompt in prompts]
        self._format.require_fit(max(map(len, tokens)))

        vectors = np.empty((len(prompts), len(self._layers), self._config.width), np.float32)
        for rows in group_by_length(tokens):
            vectors[rows] = self._batches.map(self._label_batch, [tokens[row] for row in rows])
        return labels_from_layers(vectors, self._config.extra_layers)

    def _label_batch(self, tokens: Sequence[list[int]]) -> list[np.ndarray]:
        return list(self._pooled_states({"input_ids": torch.tensor(tokens)}).cpu().numpy())


class VisionEncoderLabeller(_EncoderLabeller):
    """A `VisionEncoderLabeller` labels a prompt's frame, as the model's own processor prepares it, and no text."""

    def __init__(self, config: LabellerConfig) -> None:
        self._processor = load_image_processor(config)
        example_inputs = self._process([np.zeros((64, 64, 3), np.uint8)])
        super().__init__(config, "vision encoder", example_inputs)

    def label(self, prompts: Sequence[Prompt]) -> Labels:
        """Return the pooled states of each prompt's image."""
        vectors = self._batches.map(self._label_batch, [prompt.image for prompt in prompts])
        return labels_from_layers(np.stack(vectors), self._config.extra_layers)

    def _label_batch(self, frames: Sequence[Any]) -> list[np.ndarray]:
        return list(self._pooled_states(self._process(frames)).cpu().numpy())

    def _process(self, frames: Sequence[np.ndarray]) -> Mapping[str, Tensor]:
        return self._processor(images=[Image.fromarray(frame) for frame in frames], return_tensors="pt")


def load_image_processor(config: LabellerConfig) -> Any:
    """Load what resizes and normalises images for the model."""
    with explaining_load_failures(config):
        return transformers.AutoImageProcessor.from_pretrained(config.model, **pretrained_options(config))


def layer_states(output: Any) -> tuple[Tensor, ...]:
    """Return an encoder's embeddings and each layer's states. The last are its final output, after any norm."""
    return (*output.hidden_states[:-1], output.last_hidden_state)


def as_token_states(states: Tensor) -> Tensor:
    """Return a layer's states as (N, tokens, width). The tokens of a (N, width, H, W) feature map are its places."""
    return states.flatten(2).transpose(1, 2) if states.ndim == 4 else states


class SentenceLabeller:
    """A `SentenceLabeller` gives the vector that sentence-transformers gives, from that library's own modules.

    A prompt that the library would cut is refused, since its end is the part that describes the game.
    """

    batches_at_once = BATCHES_TO_FIND_EQUAL_LENGTHS

    def __init__(self, config: LabellerConfig) -> None:
        self._config = config
        self._batches = ShrinkingBatches(config.batch_size)

        model = _load_sentence_transformer(config)
        width = model.get_embedding_dimension()
        if width != config.width:
            raise model_error(config, f"cuts its vector from {config.width} to {width}. Set labeller.pooling to mean")
        if config.random_weights is not None:
            _randomise_weights(model, config.random_weights)

        self._model = move_to_device(model, config.device).eval()
        self._instruction = model.prompts.get(model.default_prompt_name) or None  # such as `query: `, before each text

    def label(self, prompts: Sequence[Prompt]) -> Labels:
        """Return the sentence embedding of each prompt's text."""
        texts = [prompt.text for prompt in prompts]
        instruction = self._instruction or ""
        tokens = self._model.tokenizer([instruction + text for text in texts], verbose=False)["input_ids"]
        require_fit(self._config, max(map(len, tokens)), self._model.max_seq_length)

        vectors = np.empty((len(prompts), self._config.width), np.float32)
        for rows in group_by_length(tokens):
            vectors[rows] = self._batches.map(self._label_batch, [texts[row] for row in rows])
        return Labels(vectors)

    @torch.inference_mode()
    @true_float32()
    def _label_batch(self, texts: Sequence[str]) -> list[np.ndarray]:
        features = dict(self._model.preprocess(list(texts), prompt=self._instruction))
        for name, feature in features.items():
            if torch.is_tensor(feature):
                features[name] = feature.to(self._model.device)
        return list(self._model(features)["sentence_embedding"].float().cpu().numpy())


def sentence_width(config: LabellerConfig) -> int | None:
    """Return the width of a sentence-transformers model's vector, or None for a model that is not that library's.

    It is set by the last module that projects or pools, and is read from that one's settings, without the weights.
    """
    modules = _read_model_json(config, "modules.json") or []
    for module in reversed(modules):
        if module["path"]:
            module_settings = _read_model_json(config, f"{module['path']}/config.json") or {}
            if module_settings.get("out_features"):
                return module_settings["out_features"]
        if module["type"].endswith(".Pooling"):
            from sentence_transformers.sentence_transformer.modules import Pooling  # slow to import

            pooling = Pooling.load(config.model, module["path"], **hub_options(config.model, config.revision))
            return pooling.get_embedding_dimension()
    return None


def _read_model_json(config: LabellerConfig, name: str) -> Any:
    """Parse one of the model's files, from its folder or the hub. Return None if it has no such file."""
    try:
        if is_folder(config.model):
            path = Path(config.model, name)
        else:
            path = Path(hf_hub_download(config.model, name, **hub_options(config.model, config.revision)))
        return json.loads(path.read_bytes())
    except (EntryNotFoundError, FileNotFoundError):
        return None


def _load_sentence_transformer(config: LabellerConfig) -> Any:
    from sentence_transformers import SentenceTransformer  # slow to import

    with explaining_load_failures(config):
        model_options = {"dtype": config.dtype, "use_safetensors": True}
        return SentenceTransformer(config.model, device="cpu", model_kwargs=model_options, **pretrained_options(config))


def _randomise_weights(model: Any, seed: int) -> None:
    """Draw a sentence-transformers model's weights afresh: its transformer's, and those of any layers after it."""
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        transformer = model.transformers_model
        untrained_transformer = type(transformer)(transformer.config)
        transformer.load_state_dict(untrained_transformer.state_dict())

        for later_module in list(model)[1:]:
            for layer in later_module.modules():
                if hasattr(layer, "reset_parameters"):
                    layer.reset_parameters()
