"""`fit_to_model` fills in the `labeller` settings that follow from the model, and refuses any that it can't meet.

The *labeller* is the model that turns a prompt into a vector, its *label*, by *pooling* one layer's token states.
`Traits` say what kind of model it is, and how deep and wide. This runs when an experiment is planned, and its results
join the labeller's *identity*, the settings that are hashed to name its labels.
"""

from collections.abc import Sequence
from typing import TypedDict

from ops.llm.labels.settings import VLLM_BACKENDS, LabellerSettings
from ops.settings import AUTO
from resources.errors import BadInput
from resources.models.traits import Traits


class FittedKeys(TypedDict):
    """`FittedKeys` are the keys of a labeller's identity that depend on its model, with layers counted from 0."""

    width: int
    layer: int
    layers: list[int]
    pooling: str
    chat: bool


def fit_to_model(labeller: LabellerSettings, traits: Traits) -> FittedKeys:
    """Work out a labeller's width, layers, pooling and use of chat, for a model with these traits."""
    if traits.kind != "decoder":
        _require_suits_an_encoder(labeller, traits)
    layer = _count_from_zero(labeller, traits, labeller.layer, key="layer")
    layers = [_count_from_zero(labeller, traits, extra_layer, key="layers") for extra_layer in labeller.layers]

    # A sentence-transformers model gives its sentence vector only from its last layer, and not through vLLM.
    can_pool_sentences = (
        bool(traits.sentence_width)
        and {layer, *layers} == {traits.layers}
        and not labeller.generate_tokens
        and labeller.backend not in VLLM_BACKENDS
    )
    pooling: str = labeller.pooling
    if pooling == AUTO:
        pooling = "sentence" if can_pool_sentences and not labeller.chat else traits.pooling
    chat = labeller.chat
    if chat is None:
        chat = traits.has_chat_template and pooling != "sentence"

    if pooling == "sentence" and (chat or not can_pool_sentences):
        problem = "is sentence, which needs a sentence-transformers model, its last layer alone, and no chat"
        raise _bad_key("pooling", f"{problem}. Set it to mean")
    _require_pooling_sees_the_prompt(labeller, traits, pooling, layer, layers)
    _require_chat_suits_the_model(labeller, traits, chat)

    width = _label_width(labeller, traits, pooling, layer, layers)
    return FittedKeys(width=width, layer=layer, layers=layers, pooling=pooling, chat=chat)


def _require_suits_an_encoder(labeller: LabellerSettings, traits: Traits) -> None:
    """Refuse what an encoder can't do: it reads one kind of input, doesn't write, and doesn't run in vLLM."""
    reason = f"{labeller.model} is a {traits.kind}"
    inputs = "image" if traits.kind == "vision encoder" else "text"
    if labeller.inputs != inputs:
        raise _bad_key("inputs", f"is {labeller.inputs}, but {reason}. Set it to {inputs}")
    if labeller.generate_tokens:
        raise _bad_key("generate_tokens", f"is set, but {reason}, and can't write. Set it to 0")
    if labeller.history and inputs == "image":
        raise _bad_key("history", f"is given as text, but {reason}. Set it to 0")
    if labeller.backend in VLLM_BACKENDS:
        raise _bad_key("backend", f"is {labeller.backend}, which runs decoders, but {reason}. Set it to transformers")


def _count_from_zero(labeller: LabellerSettings, traits: Traits, layer: int, key: str) -> int:
    """Turn a layer that may be counted from the end into one counted from 0, which is the embeddings."""
    output_count = traits.layers + 1  # the embeddings, and each layer's output
    if not -output_count <= layer < output_count:
        problem = f"{labeller.model} has {traits.layers} layers. Choose 0 to {traits.layers}, or -1 for the last"
        raise _bad_key(key, f"asks for layer {layer}, but {problem}")
    return layer % output_count


def _require_pooling_sees_the_prompt(
    labeller: LabellerSettings, traits: Traits, pooling: str, layer: int, layers: Sequence[int]
) -> None:
    """Refuse a pooling that would give every prompt the same label."""
    if pooling == "first" and traits.kind == "decoder":
        problem = f"the first token of {labeller.model} reads nothing. Set it to last or mean"
        raise _bad_key("pooling", f"is first, but {problem}")
    if pooling != "mean" and 0 in (layer, *layers):
        problem = f"its {pooling} token's embedding is alike for all prompts. Choose a later layer, or mean pooling"
        raise _bad_key("layer" if layer == 0 else "layers", f"asks for layer 0, but {problem}")


def _require_chat_suits_the_model(labeller: LabellerSettings, traits: Traits, chat: bool) -> None:
    if chat and traits.kind != "decoder":
        raise _bad_key("chat", f"is true, but {labeller.model} is a {traits.kind}. Remove the key")
    if labeller.reads_images and traits.kind == "decoder" and not chat:
        problem = "must be true with images, and the model needs a chat template, which says where the image goes"
        raise _bad_key("chat", problem)


def _label_width(labeller: LabellerSettings, traits: Traits, pooling: str, layer: int, layers: Sequence[int]) -> int:
    """Return the length of a label, which all saved layers must share, and `labeller.width` must match if it is set."""
    if any(traits.widths[extra_layer] != traits.widths[layer] for extra_layer in layers):
        raise _bad_key("layers", f"must all be as wide as labeller.layer, but the layers' widths are {traits.widths}")

    width = traits.sentence_width if pooling == "sentence" else traits.widths[layer]
    assert width is not None  # `sentence` has been refused for a model that has no such vector
    if labeller.width not in (None, width):
        raise _bad_key("width", f"is {labeller.width}, but {labeller.model} is {width} wide. Remove the key")
    return width


def _bad_key(key: str, problem: str) -> BadInput:
    return BadInput(f"labeller.{key} {problem}.", field=f"labeller.{key}")
