"""Architectures with random weights, to test their code paths."""

import transformers

from tests.helpers import MODEL


def tiny_model(folder, kind="llama", seed=0, tokenizer=None, **settings):
    tokenizer = tokenizer or transformers.AutoTokenizer.from_pretrained(MODEL)
    sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokenizer), **sizes, **settings)
    transformers.set_seed(seed)
    loader = transformers.AutoModel if kind == "bert" else transformers.AutoModelForCausalLM
    loader.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder
