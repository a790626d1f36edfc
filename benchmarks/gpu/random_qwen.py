"""A model of Qwen3-4B's shape with random weights, and a tokenizer for it, made without the hub."""

from pathlib import Path

import tokenizers
import torch
import transformers

from ops.llm.text.template import read_template

QWEN3_4B = {
    "vocab_size": 151_936,
    "hidden_size": 2560,
    "intermediate_size": 9728,
    "num_hidden_layers": 36,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "head_dim": 128,
}
SMALL = {name: max(size // 32, 1) for name, size in QWEN3_4B.items()} | {"num_hidden_layers": 3, "head_dim": 16}
TURN = "user: {{ messages[0].content }}\nassistant:"


def save_random_qwen(folder: Path, device: str) -> None:
    """It is small on a CPU."""
    words = tokenizers.ByteLevelBPETokenizer()
    words.train_from_iterator(map(read_template, ("full", "brief")), min_frequency=1, show_progress=False)
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<pad>", chat_template=TURN)
    tokenizer.save_pretrained(folder)
    shape = transformers.Qwen3Config(**SMALL if device == "cpu" else QWEN3_4B, tie_word_embeddings=True)
    transformers.logging.disable_progress_bar()
    transformers.set_seed(0)
    with torch.device(device):
        transformers.AutoModelForCausalLM.from_config(shape, dtype=torch.bfloat16).save_pretrained(folder)
