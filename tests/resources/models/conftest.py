import pytest
import transformers

from tests.helpers import MODEL


@pytest.fixture(scope="session")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture
def save_tiny_model(tmp_path, tokenizer):
    """Saves an architecture with random weights, to test its code path."""

    def save(kind="llama", name="model", seed=0, **settings):
        sizes = {"hidden_size": 16, "num_hidden_layers": 3, "num_attention_heads": 2, "intermediate_size": 32}
        config = transformers.AutoConfig.for_model(kind, vocab_size=len(tokenizer), **sizes, **settings)
        transformers.set_seed(seed)
        (transformers.AutoModel if kind == "bert" else transformers.AutoModelForCausalLM).from_config(
            config
        ).save_pretrained(tmp_path / name)
        tokenizer.save_pretrained(tmp_path / name)
        return tmp_path / name

    return save
