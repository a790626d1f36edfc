"""Contract tests against the real vLLM package. They need an environment of their own, with vLLM and pytest."""

import os
import sys
from functools import partial
from pathlib import Path

import pytest

HERE = Path(__file__).parent
pytest.register_assert_rewrite("reference")
os.environ.update(VLLM_HOST_IP="127.0.0.1", VLLM_NO_USAGE_STATS="1", GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")


@pytest.fixture(scope="session", autouse=True)
def _shim_without_a_gpu(tmp_path_factory):
    """vLLM finds a platform plugin through package metadata, in this process and in those that it starts."""
    import torch

    if torch.cuda.device_count():
        return
    site = tmp_path_factory.mktemp("site")
    metadata = site / "cpu_shim-0.dist-info"
    metadata.mkdir()
    (metadata / "METADATA").write_text("Metadata-Version: 2.1\nName: cpu_shim\nVersion: 0\n")
    (metadata / "entry_points.txt").write_text("[vllm.platform_plugins]\ncpu_shim = cpu_shim:platform\n")
    sys.path.append(str(site))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [str(site), str(HERE), os.environ.get("PYTHONPATH")]))
    os.environ["VLLM_WORKER_MULTIPROC_METHOD"] = "fork"  # saves importing vLLM again for each engine
    os.environ["VLLM_CPU_OMP_THREADS_BIND"] = "nobind"


@pytest.fixture(scope="session")
def text(tmp_path_factory):
    from reference import Reference
    from tiny_models import build_text_model

    folder = tmp_path_factory.mktemp("qwen3")
    build_text_model(folder)
    return Reference(folder, vision=False, images=False)


@pytest.fixture(scope="session")
def vision(tmp_path_factory):
    return _vision_reference(tmp_path_factory.mktemp("qwen3-vl"), images=True)


@pytest.fixture(scope="session")
def vision_without_images(tmp_path_factory):
    return _vision_reference(tmp_path_factory.mktemp("qwen3-vl"), images=False)


def _vision_reference(folder, images):
    from reference import Reference
    from tiny_models import build_vision_model

    build_vision_model(folder)
    return Reference(folder, vision=True, images=images)


@pytest.fixture(params=["text", "vision"])
def model(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def agree(request):
    from reference import assert_agree

    return partial(assert_agree, name=request.node.nodeid)


def pytest_terminal_summary(terminalreporter):
    reference = sys.modules.get("reference")
    if reference:
        terminalreporter.section("lowest cosine to transformers")
        for name, cosine in reference.cosines.items():
            terminalreporter.line(f"{cosine:.7f}  {name}")
