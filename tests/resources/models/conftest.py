import pytest
import transformers

from tests.helpers import MODEL
from tests.resources.models.tiny import tiny_model


@pytest.fixture(scope="session")
def tokenizer():
    return transformers.AutoTokenizer.from_pretrained(MODEL)


@pytest.fixture
def save_tiny_model(tmp_path, tokenizer):
    def save(kind="llama", name="model", seed=0, **settings):
        return tiny_model(tmp_path / name, kind, seed, tokenizer, **settings)

    return save
