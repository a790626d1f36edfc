"""A model of Qwen3-4B's shape is made here with random weights, and with a tokenizer, so that no hub is needed."""

from pathlib import Path

import tokenizers
import torch
import transformers

from ops.llm.text.template import read_template

_QWEN3_4B_SHAPE = {
    "vocab_size": 151_936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
_SMALL_SHAPE = {
    "vocab_size": 4748,
    "hidden_size": 80,
    "intermediate_size": 304,
    "num_hidden_layers": 3,
    "num_attention_heads": 1,
    "num_key_value_heads": 1,
    "head_dim": 16,
}
_CHAT_TEMPLATE = "user: {{ messages[0].content }}\nassistant:"


def save_random_qwen(folder: Path, device: str) -> None:
    """Save the model and its tokenizer in `folder`. For the device `cpu`, the model is much smaller."""
    byte_pairs = tokenizers.ByteLevelBPETokenizer()
    texts = [read_template("full"), read_template("brief")]
    byte_pairs.train_from_iterator(texts, min_frequency=1, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=byte_pairs, pad_token="<pad>", chat_template=_CHAT_TEMPLATE
    )
    tokenizer.save_pretrained(folder)

    shape = _SMALL_SHAPE if device == "cpu" else _QWEN3_4B_SHAPE
    config = transformers.Qwen3Config(**shape, tie_word_embeddings=True)
    transformers.logging.disable_progress_bar()
    transformers.set_seed(0)
    with torch.device(device):
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
