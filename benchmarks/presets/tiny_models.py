"""The presets' models are made here in their own architectures, tiny and with random weights. No hub is needed."""

from pathlib import Path
from typing import Any

import tokenizers
import torch
import transformers

from ops.llm.text.template import read_template

_END_OF_TURN = "<|im_end|>"
_PADDING = "<|endoftext|>"
_VISION_TOKENS = ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]

# For turns without tools, these give the text that Qwen3's and Qwen3-VL's own templates give.
_QWEN3_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n"
    "{% if enable_thinking is false %}<think>\n\n</think>\n\n{% endif %}{% endif %}"
)
_QWEN3_VL_TEMPLATE = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n"
    "{% if message.content is string %}{{ message.content }}{% else %}{% for part in message.content %}"
    "{% if part.type == 'text' %}{{ part.text }}{% else %}<|vision_start|><|image_pad|><|vision_end|>{% endif %}"
    "{% endfor %}{% endif %}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
_WIDTH = 32


def qwen_tokenizer() -> Any:
    """Make a tokenizer with Qwen3's special tokens and chat template, whose words come from the shipped prompts."""
    byte_pairs = tokenizers.ByteLevelBPETokenizer()
    texts = [read_template("full"), read_template("brief")]
    byte_pairs.train_from_iterator(texts, min_frequency=1, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_pairs, pad_token=_PADDING, eos_token=_END_OF_TURN, chat_template=_QWEN3_TEMPLATE
    )
    tokenizer.add_tokens(["<|im_start|>", *_VISION_TOKENS], special_tokens=True)
    tokenizer.add_tokens(["<think>", "</think>"])  # as in Qwen3, they stay in a decoded reply
    return tokenizer


def save_qwen3(folder: Path, layers: int) -> None:
    """Save a narrow Qwen3 that has so many layers."""
    tokenizer = qwen_tokenizer()
    config = transformers.Qwen3Config(**_decoder_shape(tokenizer, layers), tie_word_embeddings=True)
    _save_with_random_weights(transformers.Qwen3ForCausalLM, config, folder)
    tokenizer.save_pretrained(folder)


def save_qwen3_vl(folder: Path) -> None:
    """Save a tiny Qwen3-VL. Its processor needs torchvision."""
    tokenizer = qwen_tokenizer()
    tokenizer.chat_template = _QWEN3_VL_TEMPLATE
    start, end, image, video = tokenizer.convert_tokens_to_ids(_VISION_TOKENS)
    rope = {"rope_type": "default", "rope_theta": 5e6, "mrope_section": [4, 2, 2], "mrope_interleaved": True}
    config = transformers.Qwen3VLConfig(
        text_config=_decoder_shape(tokenizer, layers=3) | {"rope_parameters": rope},
        vision_config={
            "depth": 3,
            "hidden_size": _WIDTH,
            "intermediate_size": 64,
            "num_heads": 2,
            "out_hidden_size": _WIDTH,
            "deepstack_visual_indexes": [0, 1],
        },
        image_token_id=image,
        video_token_id=video,
        vision_start_token_id=start,
        vision_end_token_id=end,
        tie_word_embeddings=True,
    )
    _save_with_random_weights(transformers.Qwen3VLForConditionalGeneration, config, folder)

    pixels = {"patch_size": 16, "size": {"shortest_edge": 256 * 256, "longest_edge": 4096 * 4096}}
    processor_class: Any = transformers.Qwen3VLProcessor
    processor_class(
        image_processor=transformers.Qwen2VLImageProcessor(**pixels),
        video_processor=transformers.Qwen3VLVideoProcessor(**pixels),
        tokenizer=tokenizer,
        chat_template=_QWEN3_VL_TEMPLATE,
    ).save_pretrained(folder)


def save_clip(folder: Path) -> None:
    """Save a tiny CLIP with ViT-B/32's image size and embedding width. Each of its tokens is one byte."""
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokens = [*letters, *(f"{letter}</w>" for letter in letters), "<|startoftext|>", _PADDING]
    tower = {"hidden_size": _WIDTH, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 1}
    text_tower = tower | {
        "vocab_size": len(tokens),
        "max_position_embeddings": 4 * 77,  # CLIP's 77 tokens have about four letters each
        "bos_token_id": len(tokens) - 2,
        "eos_token_id": len(tokens) - 1,
        "pad_token_id": len(tokens) - 1,
    }
    config = transformers.CLIPConfig(text_config=text_tower, vision_config=tower, projection_dim=512)
    _save_with_random_weights(transformers.CLIPModel, config, folder)

    tokenizer = transformers.CLIPTokenizer(vocab={token: number for number, token in enumerate(tokens)}, merges=[])
    processor_class: Any = transformers.CLIPProcessor
    processor_class(transformers.CLIPImageProcessorPil(), tokenizer).save_pretrained(folder)


def save_minilm(folder: Path) -> None:
    """Save a tiny text encoder in MiniLM's architecture, which is BERT's."""
    word_pieces = tokenizers.BertWordPieceTokenizer()
    word_pieces.train_from_iterator([read_template("full")], min_frequency=1, show_progress=False)
    tokenizer = transformers.BertTokenizer(vocab=word_pieces.get_vocab())
    config = transformers.BertConfig(
        vocab_size=len(tokenizer), hidden_size=_WIDTH, intermediate_size=64, num_hidden_layers=2, num_attention_heads=2
    )
    _save_with_random_weights(transformers.BertModel, config, folder)
    tokenizer.save_pretrained(folder)


def _decoder_shape(tokenizer: Any, layers: int) -> dict[str, Any]:
    return {
        "vocab_size": len(tokenizer),
        "hidden_size": _WIDTH,
        "intermediate_size": 64,
        "num_hidden_layers": layers,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 16,
        "max_position_embeddings": 40_960,
        "eos_token_id": tokenizer.eos_token_id,
        "initializer_range": 0.1,  # large enough that a state depends on its context
    }


def _save_with_random_weights(model_class: Any, config: Any, folder: Path) -> None:
    transformers.logging.disable_progress_bar()
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        model_class(config).save_pretrained(folder)
