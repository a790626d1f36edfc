"""A dual encoder is a frozen CLIP or SigLIP model, which puts texts and images in one space."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from resources.errors import BadInput, one_line
from resources.models.revisions import hub_options
from resources.runtime.devices import move_to_device, true_float32


class DualEncoder:
    """A `DualEncoder` embeds texts and images as vectors of length 1. Errors name `field`, the model's setting."""

    def __init__(self, model: str, revision: str | None, device: str, field: str) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        options = hub_options(model, revision)
        try:
            network = _load_network(model, options)
            self._processor = transformers.AutoProcessor.from_pretrained(model, **options)
        except Exception as error:  # transformers raises many kinds, from many libraries
            raise BadInput(
                f"{field}: {model} can't be loaded ({one_line(error)}). Name a CLIP or SigLIP model.", field=field
            ) from error

        self._network = move_to_device(network, device).eval()
        self._max_tokens = network.config.text_config.max_position_embeddings
        self._field = field

    def check_texts(self, texts: Sequence[str]) -> None:
        """Refuse a text that is too long. Cutting it would give states that differ at its end one embedding."""
        lengths = [len(tokens) for tokens in self._processor.tokenizer(list(texts), verbose=False)["input_ids"]]
        longest = max(lengths)
        if longest > self._max_tokens:
            excerpt = textwrap.shorten(texts[lengths.index(longest)], 120, placeholder="…")
            raise BadInput(
                f'{self._field}: it reads {self._max_tokens} tokens, and a description has {longest}: "{excerpt}" '
                "Shorten what your environment's describe returns, name an encoder that reads more, "
                "or set clip.target to image.",
                field=self._field,
            )

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        """Return the (N, width) embeddings of N texts."""
        self.check_texts(texts)
        # SigLIP was trained on texts padded to its full length, and reads the last position.
        inputs = self._processor.tokenizer(list(texts), padding="max_length", max_length=self._max_tokens)
        return self._embed(self._network.get_text_features, inputs.convert_to_tensors("pt"))

    def embed_images(self, frames: Sequence[np.ndarray]) -> np.ndarray:
        """Return the (N, width) embeddings of N frames, each (H, W, 3) uint8."""
        images = [Image.fromarray(frame) for frame in frames]
        inputs = self._processor.image_processor(images=images, return_tensors="pt")
        return self._embed(self._network.get_image_features, inputs)

    @torch.inference_mode()
    @true_float32()
    def _embed(self, get_features: Any, inputs: Any) -> np.ndarray:
        vectors = get_features(**inputs.to(self._network.device)).pooler_output
        return torch.nn.functional.normalize(vectors, dim=-1).cpu().numpy()


def _load_network(model: str, options: dict[str, Any]) -> Any:
    network, loading_info = transformers.AutoModel.from_pretrained(
        model, dtype=torch.float32, output_loading_info=True, **options
    )
    if not (hasattr(network, "get_text_features") and hasattr(network, "get_image_features")):
        raise TypeError(f"{type(network).__name__} doesn't embed both texts and images")
    if loading_info["missing_keys"]:  # they would be random
        raise ValueError(f"its files lack {min(loading_info['missing_keys'])}")
    return network
