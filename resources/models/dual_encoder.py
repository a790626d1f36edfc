"""A frozen CLIP or SigLIP model, which puts texts and images in one space."""

import textwrap
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
import transformers
from PIL import Image

from resources.errors import BadInput, one_line
from resources.models.revisions import where_from
from resources.runtime.devices import torch_device


class DualEncoder:
    def __init__(self, model: str, revision: str | None, device: str, field: str) -> None:
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
        source = where_from(model, revision)
        try:
            network, loading = transformers.AutoModel.from_pretrained(
                model, dtype=torch.float32, output_loading_info=True, **source
            )
            if not all(hasattr(network, f"get_{kind}_features") for kind in ("text", "image")):
                raise TypeError(f"{type(network).__name__} doesn't embed both texts and images")
            if loading["missing_keys"]:  # they would be random
                raise ValueError(f"its files lack {min(loading['missing_keys'])}")
            self._processor = transformers.AutoProcessor.from_pretrained(model, **source)
        except Exception as error:  # transformers raises many kinds, from many libraries
            problem = f"{field}: {model} can't be loaded ({one_line(error)}). Name a CLIP or SigLIP model."
            raise BadInput(problem, field=field) from error
        self._network = network.to(torch_device(device)).eval()
        self._longest = network.config.text_config.max_position_embeddings
        self._field = field

    def check_texts(self, texts: Sequence[str]) -> None:
        """Refuses a text that is too long. Cutting it would give states that differ at its end one embedding."""
        lengths = list(map(len, self._processor.tokenizer(list(texts), verbose=False)["input_ids"]))
        if (most := max(lengths)) > self._longest:
            text = textwrap.shorten(texts[lengths.index(most)], 120, placeholder="…")
            raise BadInput(
                f'{self._field}: it reads {self._longest} tokens, and a description has {most}: "{text}" '
                "Shorten what your environment's describe returns, name an encoder that reads more, "
                "or set clip.target to image.",
                field=self._field,
            )

    def embed_texts(self, texts: Sequence[str]) -> np.ndarray:
        self.check_texts(texts)
        # SigLIP was trained on texts padded to its full length, and reads the last position.
        inputs = self._processor.tokenizer(list(texts), padding="max_length", max_length=self._longest)
        return self._embed(self._network.get_text_features, inputs.convert_to_tensors("pt"))

    def embed_images(self, frames: Sequence[np.ndarray]) -> np.ndarray:
        inputs = self._processor.image_processor(images=list(map(Image.fromarray, frames)), return_tensors="pt")
        return self._embed(self._network.get_image_features, inputs)

    @torch.inference_mode()
    def _embed(self, features: Any, inputs: Any) -> np.ndarray:
        """(N, width), of length 1."""
        vectors = features(**inputs.to(self._network.device)).pooler_output
        return torch.nn.functional.normalize(vectors, dim=-1).cpu().numpy()
