"""A transformer's shape is read here from its `config.json`, without importing torch or asking the hub."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from resources.models.download_cache import snapshots_for
from resources.models.revisions import is_folder


class ModelShape(NamedTuple):
    """A `ModelShape` holds the sizes that decide how much memory a transformer takes."""

    width: int
    layers: int
    feed_forward: int  # units in a layer's feed-forward block, over all its experts
    query_width: int  # over all the attention heads
    key_width: int  # less than that, where heads share their keys
    vocabulary: int
    has_own_head: bool = False  # or else the output layer shares the embeddings' weights
    vision_parameters: int = 0

    @property
    def parameters(self) -> int:
        """The count takes every feed-forward block to be gated, which is a third too many for an older model's."""
        attention = 2 * self.width * (self.query_width + self.key_width)
        feed_forward = 3 * self.width * self.feed_forward
        embeddings = self.vocabulary * self.width * (2 if self.has_own_head else 1)
        return self.layers * (attention + feed_forward) + embeddings + self.vision_parameters


_QWEN3_4B = ModelShape(width=2560, layers=36, feed_forward=9728, query_width=4096, key_width=1024, vocabulary=151_936)

# With these, the large presets are sized on a machine that can't reach the hub.
_PUBLISHED_SHAPES = {
    "Qwen/Qwen3-4B": _QWEN3_4B,
    "Qwen/Qwen3-VL-4B-Instruct": _QWEN3_4B._replace(vision_parameters=420_000_000),
    "openai/clip-vit-base-patch32": ModelShape(512, 12, 2048, 512, 512, 49_408, vision_parameters=88_000_000),
}


def shape_of(model: str, revision: str | None) -> ModelShape | None:
    """Return the shape of a folder's or a hub name's model, or None if no `config.json` on this machine gives it."""
    folders = [Path(model)] if is_folder(model) else snapshots_for(model, revision or "main")
    if not folders:
        return _PUBLISHED_SHAPES.get(model)
    try:
        return _shape_in(json.loads((folders[0] / "config.json").read_bytes()))
    except (OSError, ValueError, KeyError, TypeError):  # it is no transformer, or it has other names for its sizes
        return _PUBLISHED_SHAPES.get(model)


def _shape_in(config: dict[str, Any]) -> ModelShape:
    text = config.get("text_config", config)
    width = text["hidden_size"]
    heads = text["num_attention_heads"]
    head_width = text.get("head_dim") or width // heads
    key_heads = text.get("num_key_value_heads") or heads
    experts = text.get("num_experts") or text.get("num_local_experts") or 1
    expert_units = text.get("moe_intermediate_size") or text["intermediate_size"]
    return ModelShape(
        width=width,
        layers=text["num_hidden_layers"],
        feed_forward=experts * expert_units,
        query_width=heads * head_width,
        key_width=key_heads * head_width,
        vocabulary=text.get("vocab_size", 0),  # an encoder of images has none
        has_own_head=config.get("tie_word_embeddings") is False,
        vision_parameters=_vision_parameters(config["vision_config"]) if "vision_config" in config else 0,
    )


def _vision_parameters(vision: dict[str, Any]) -> int:
    layers = vision.get("depth") or vision.get("num_hidden_layers", 12)  # a default is left out of the file
    return 12 * layers * vision.get("hidden_size", 768) ** 2
