"""A user's back end, with the slips that people make."""

import textwrap

import numpy as np
import pytest

from assets.pinning import Pinned
from ops.llm.labels.labelling import load_labelling
from pipeline import CraftlineError, load_experiment
from resources.home.layout import Home
from resources.models.labeller import Generation, Prompt
from resources.models.revisions import ModelResolver
from resources.store.label_cache import LabelCache
from resources.store.tables import read_table
from tests.helpers import TOY, build

MODULE = """import sys
import numpy as np
import torch
from resources.models.labeller import Generation, Labels

def lengths(prompts):
    return np.array([[1.0, len(prompt.text)] for prompt in prompts])

class Mine:
    def __init__(self, config):
        self.buffer = np.zeros((9, 2), np.float32)

    def label(self, prompts):
{label}

    def generate(self, prompts):
{generate}
"""
PROMPTS = [Prompt("ccc"), Prompt("a"), Prompt("bb")]
EXPECTED = [[1, 3], [1, 1], [1, 2]]
SORT = "prompts.sort(key=lambda prompt: len(prompt.text))\n"
WRITE = "return [Generation(prompt.text, (len(prompt.text),)) for prompt in prompts]"
WRITE_TEXT = "return [Generation(prompt.text, ()) for prompt in prompts]"
READ_REPLY = "return Labels(lengths([prompt.generation for prompt in prompts]))"


@pytest.fixture
def labelling(tmp_path):
    def load(label="return Labels(lengths(prompts))", generate=WRITE, settings=()):
        bodies = {"label": textwrap.indent(label, " " * 8), "generate": textwrap.indent(generate, " " * 8)}
        (tmp_path / "mine.py").write_text(MODULE.format(**bodies))
        experiment = load_experiment(TOY, [f"labeller.backend={tmp_path}/mine.py:Mine", "labeller.width=2", *settings])
        pinned = Pinned(experiment, ModelResolver(Home(tmp_path).models, online=False))
        spec = pinned.labeller
        return load_labelling(spec, pinned.locations, experiment.execution, LabelCache(tmp_path / "cache", 10**8))

    return load


@pytest.mark.parametrize(
    "label",
    [
        SORT + "return Labels(lengths(prompts))",
        "return Labels(lengths(prompts)[::-1])",
        "return Labels(lengths(prompts) / lengths(prompts).max())",
    ],
    ids=["sorted", "reversed", "normalised"],
)
def test_labels_that_depend_on_the_batch_are_refused_and_not_cached(labelling, label):
    for _ in range(2):
        with pytest.raises(CraftlineError, match="one answer in a batch of 3, and another alone"):
            labelling(label).vectors(PROMPTS)


def test_a_larger_batch_is_checked_again(labelling):
    sorting = labelling(SORT + "return Labels(lengths(prompts))")
    sorting.vectors([Prompt("x"), Prompt("yy")])
    with pytest.raises(CraftlineError, match="another alone"):
        sorting.vectors(PROMPTS)


@pytest.mark.parametrize("write", [WRITE, WRITE_TEXT], ids=["tokens", "text"])
def test_generations_in_another_order_are_refused(labelling, write):
    with pytest.raises(CraftlineError, match="another alone"):
        labelling(generate=SORT + write, settings=["labeller.generate_tokens=2"]).generate(PROMPTS)


@pytest.mark.parametrize("tokens", ["", ", ()", ", None"])
def test_a_generation_needs_no_token_ids(labelling, tokens):
    write = f"return [Generation(2 * prompt.text{tokens}) for prompt in prompts]"
    model = labelling(READ_REPLY, write, ["labeller.generate_tokens=2"])
    assert [label.generation.text for label in model.label(PROMPTS)] == ["cccccc", "aa", "bbbb"]
    replies = [Prompt("a", generation=Generation(text, ())) for text in ("yes", "no")]
    assert model.vectors(replies).tolist() == [[1, 3], [1, 2]]


def test_generations_without_token_ids_are_stored_and_no_tokens_are_counted(toy_home, tmp_path, labelling):
    labelling("return Labels([[1, sum(prompt.generation.text.encode())] for prompt in prompts])", WRITE_TEXT)
    settings = f"labeller={{backend: '{tmp_path}/mine.py:Mine', width: 2, generate_tokens: 2}}"
    built = build(toy_home, settings, until="hidden_states")
    prompts = read_table(built["prompts[1]"], "prompts.parquet")["prompt"]
    assert read_table(built["generations[1]"], "generations.parquet")["text"].to_list() == prompts.to_list()
    assert "mean_tokens" not in built["generations[1]"].manifest.summary


@pytest.mark.parametrize(
    ("write", "words"),
    [
        ("return [Generation('a', (1,))]", "1 generations for 3 prompts"),
        ("return [Generation('', ()) for _ in prompts]", "neither text nor tokens"),
    ],
)
def test_a_missing_generation_is_named(labelling, write, words):
    with pytest.raises(CraftlineError, match=words):
        labelling(generate=write, settings=["labeller.generate_tokens=2"]).generate(PROMPTS)


@pytest.mark.parametrize(
    "label",
    [
        "self.buffer[: len(prompts)] = lengths(prompts)\nreturn Labels(self.buffer[: len(prompts)])",
        "return Labels(lengths([prompts.pop(0) for _ in range(len(prompts))]))",
        "return Labels(lengths(prompts).astype(int).tolist())",
        "return Labels(torch.tensor(lengths(prompts)).half())",
    ],
    ids=["buffer", "emptied", "lists", "torch"],
)
def test_harmless_habits_give_the_right_labels(labelling, label):
    model = labelling(label)
    labels = model.label(PROMPTS)
    model.label([Prompt("another")])
    assert [label.vectors[0].tolist() for label in labels] == EXPECTED


def test_a_back_end_may_change_its_frames_in_place(labelling):
    halving = "for prompt in prompts:\n    prompt.image[:] //= 2\n"
    model = labelling(halving + "return Labels(np.array([[1, prompt.image.max()] for prompt in prompts]))")
    prompts = [Prompt("a", np.full((2, 2, 3), shade, np.uint8)) for shade in (80, 40)]
    assert model.vectors(prompts).tolist() == [[1, 40], [1, 20]]
    assert [prompt.image.max() for prompt in prompts] == [80, 40]


@pytest.mark.parametrize(
    ("label", "words"),
    [
        ("return lengths(prompts)", r"mine.py:Mine\) returned ndarray from label"),
        ("lengths(prompts)", "returned NoneType from label"),
        ("return Labels(lengths(prompts) + 1j)", "complex"),
        ("return Labels(np.ma.masked_greater(lengths(prompts), 2))", "masked"),
        ("return Labels([[1, [2]] for _ in prompts])", "can't be read"),
        ("return Labels(torch.tensor(lengths(prompts), requires_grad=True))", "can't be read.*detach"),
        ("return Labels(lengths(prompts)[:, :1])", "labeller.width is 2"),
        ("return Labels(lengths(prompts), generations=[Generation('a', (1,))])", "1 generations for 3 prompts"),
        ("sys.exit('no key')", r"no key, in \S+mine.py, line 14"),
    ],
    ids=["array", "none", "complex", "masked", "ragged", "gradient", "width", "generations", "exit"],
)
def test_an_unusable_answer_is_named(labelling, label, words):
    with pytest.raises(CraftlineError, match=words):
        labelling(label).vectors(PROMPTS)


def test_a_missing_layer_is_named(labelling):
    with pytest.raises(CraftlineError, match="gave no layer 2"):
        labelling(settings=["labeller={layer: 1, layers: [1, 2]}"]).vectors(PROMPTS)


def test_tokens_may_be_numpys_but_a_generation_is_no_bare_string(labelling):
    settings = ["labeller.generate_tokens=2"]
    model = labelling(generate="return [Generation('x', np.array([4, 5])) for _ in prompts]", settings=settings)
    assert model.label(PROMPTS)[0].generation == Generation("x", (4, 5))
    with pytest.raises(CraftlineError, match=r"generated \['ccc'\]. Give a list of"):
        labelling(generate="return [prompt.text for prompt in prompts]", settings=settings).label(PROMPTS)


@pytest.mark.parametrize("statement", ["sys.exit('no key')", "raise KeyError('no key')"])
def test_a_back_end_that_cannot_start_is_quoted_with_its_line(cli, tmp_path, statement):
    (tmp_path / "mine.py").write_text(f"import sys\n\ndef start(config):\n    {statement}\n")
    reply = cli("run", TOY, "--set=labeller.backend=mine.py:start", "--json")
    assert reply.status == 2
    assert "no key" in reply.json["error"]["message"]
    assert "mine.py, line 4" in reply.json["error"]["message"]
