import numpy as np

from ops.llm.labels.labelling import Labelling
from ops.llm.labels.settings import LabellerSpec
from resources.models.labeller import Generation, Labels, Prompt
from resources.store.label_cache import LabelCache

# The keys under which released versions keep this labeller's cache versions. Users' caches hold them.
SPEC = LabellerSpec(model="a-model", width=2, generate_tokens=1)
GENERATIONS_KEY = "24ecedd8f97a5eedeb7b7b04f455099e43667fd4efaa21fd22e3b64615fe3ea5"
LABELS_KEY = "5fdf2529238df66f2c30fb065a6eac9190f5097b77b3ef86fa11e71a61e9b4fb"


class Echo:
    def label(self, prompts):
        return Labels(np.array([[1.0, len(prompt.text)] for prompt in prompts]))

    def generate(self, prompts):
        return [Generation(prompt.text, (len(prompt.text),)) for prompt in prompts]


def test_the_cache_keeps_its_keys_whatever_the_methods_are_called(tmp_path, monkeypatch):
    for method in (Labelling._compute_labels, Labelling._compute_generations):
        monkeypatch.setattr(method, "__name__", "renamed")
    cache = LabelCache(tmp_path, 10**8)

    Labelling(SPEC, template=None, training_template=None, backend=Echo(), cache=cache).label([Prompt("a")])

    assert cache.get(GENERATIONS_KEY)
    assert cache.get(LABELS_KEY)
