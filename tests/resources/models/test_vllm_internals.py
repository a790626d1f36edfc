"""What Craftline reaches inside vLLM is checked before use. A stand-in takes vLLM's place, with parts missing."""

import re
import sys
from dataclasses import replace
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from packaging.specifiers import SpecifierSet

from resources.errors import BadInput, CraftlineError
from resources.models import vllm_internals
from resources.models.labeller import LabellerConfig, Prompt
from resources.models.vllm_labeller import VllmLabeller
from resources.runtime import hardware
from tests.helpers import MODEL, ROOT

CONFIG = LabellerConfig(MODEL, None, -1, "last", False, "float32", 4, "", "cpu", 2)
INNER_LAYER = replace(CONFIG, layer=2)
PROMPTS = [Prompt("A cow."), Prompt("A zombie stands by the tree.")]
INTERFACES = "vllm.model_executor.models.interfaces"
VERSIONS = rf"Craftline supports vllm{re.escape(vllm_internals.SUPPORTED_VERSIONS)}\."


class Engine:
    """Stands for `vllm.LLM`. A prompt's state is its number of tokens."""

    def __init__(self):
        self.is_running = True
        self.model_config = SimpleNamespace(max_model_len=100)
        self.llm_engine = SimpleNamespace(engine_core=SimpleNamespace(shutdown=self.stop))
        self.calls_to_workers = []

    def stop(self):
        self.is_running = False

    def collective_rpc(self, method, args):
        self.calls_to_workers.append((method, args))
        return [True]

    def encode(self, inputs, params, **options):
        return [self.output(prompt["prompt_token_ids"]) for prompt in inputs]

    def output(self, tokens):
        return SimpleNamespace(prompt_token_ids=tokens, outputs=SimpleNamespace(data=torch.full((4,), len(tokens))))


@pytest.fixture
def engine():
    return Engine()


@pytest.fixture
def vllm(monkeypatch, engine):
    """Injects the modules, and returns the arguments that the engine was started with."""
    options = {}

    def start_engine(model, **arguments):
        options.update(arguments)
        return engine

    contents = {
        "vllm": {"__version__": "9.9.9", "LLM": start_engine, "PoolingParams": dict},
        "vllm.config": {"PoolerConfig": dict},
        "vllm.sampling_params": {"StructuredOutputsParams": dict},
        "vllm.platforms": {"current_platform": SimpleNamespace(get_device_name=lambda: "A GPU")},
        "vllm.model_executor": {},
        "vllm.model_executor.models": {},
        INTERFACES: {"supports_eagle3": lambda model: True},
    }
    for name, attributes in contents.items():
        module = ModuleType(name)
        vars(module).update(attributes, __path__=[])
        monkeypatch.setitem(sys.modules, name, module)
    monkeypatch.setattr("resources.models.vllm_labeller._set_vllm_variables", lambda: None)
    monkeypatch.setattr(hardware, "_name_getters", {})
    return options


def test_a_vllm_that_has_everything_gives_an_inner_layer_and_is_shut_down(vllm, engine, tokenizer):
    labeller = VllmLabeller(INNER_LAYER)
    lengths = [len(tokenizer(prompt.text)["input_ids"]) for prompt in PROMPTS]
    np.testing.assert_array_equal(labeller.label(PROMPTS).vectors[:, 0], lengths)

    assert vllm["worker_extension_cls"] == "resources.models.vllm_internals.InnerLayerExtension"
    assert vllm["pooler_config"] == {"task": "embed", "pooling_type": "LAST"}
    assert engine.calls_to_workers == [("give_layer", (2,))]
    assert hardware.devices_in_use() == {"vllm": "A GPU"}
    labeller.close()
    assert not engine.is_running


@pytest.mark.parametrize("is_whole_module", [False, True])
@pytest.mark.parametrize(
    ("module", "name"),
    [
        ("vllm.config", "PoolerConfig"),
        ("vllm.sampling_params", "StructuredOutputsParams"),
        ("vllm.platforms", "current_platform"),
    ],
)
def test_a_missing_name_is_reported_at_the_start_with_both_versions(vllm, monkeypatch, module, name, is_whole_module):
    if is_whole_module:
        monkeypatch.delitem(sys.modules, module)
    else:
        delattr(sys.modules[module], name)
    with pytest.raises(CraftlineError, match=rf"vLLM 9\.9\.9 has no {module}\.{name}\S* {VERSIONS}"):
        VllmLabeller(CONFIG)


@pytest.mark.parametrize("name", ["llm_engine", "model_config"])
def test_an_engine_that_lacks_an_attribute_is_reported_as_it_starts(vllm, engine, name):
    delattr(engine, name)
    with pytest.raises(CraftlineError, match=rf"vLLM 9\.9\.9 has no LLM\.{name}\S* {VERSIONS}"):
        VllmLabeller(CONFIG).label(PROMPTS)


def test_only_an_inner_layer_needs_the_interface_to_layers_and_no_engine_starts_without_it(vllm):
    del sys.modules[INTERFACES].supports_eagle3
    with pytest.raises(CraftlineError, match=rf"has no {INTERFACES}\.supports_eagle3\. {VERSIONS}"):
        VllmLabeller(INNER_LAYER).label(PROMPTS)
    assert not vllm
    assert len(VllmLabeller(CONFIG).label(PROMPTS).vectors) == 2


def test_a_worker_that_has_changed_is_reported_and_its_engine_is_stopped(vllm, engine):
    engine.collective_rpc = lambda method, args: [getattr(vllm_internals.InnerLayerExtension(), method)(*args)]
    with pytest.raises(CraftlineError, match=rf"vLLM 9\.9\.9 could not give an inner layer .*get_model.* {VERSIONS}"):
        VllmLabeller(INNER_LAYER).label(PROMPTS)
    assert not engine.is_running


def test_a_library_that_vllm_lacks_is_not_blamed_on_its_version(vllm, monkeypatch, tmp_path):
    (tmp_path / "config.py").write_text("import a_library_that_is_missing")
    sys.modules["vllm"].__path__ = [str(tmp_path)]
    monkeypatch.delitem(sys.modules, "vllm.config")
    with pytest.raises(BadInput, match=r"vLLM can't be imported .*a_library_that_is_missing"):
        VllmLabeller(CONFIG)


def test_the_tested_version_is_among_those_supported():
    [version] = re.findall(r"^vllm==(.+)$", (ROOT / "constraints-vllm.txt").read_text(), re.MULTILINE)
    assert version in SpecifierSet(vllm_internals.SUPPORTED_VERSIONS)
