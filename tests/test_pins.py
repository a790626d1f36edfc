"""pip refuses to install anything if one pinned version lies outside what pyproject.toml asks for."""

import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.helpers import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def pins_in(file):
    lines = (ROOT / file).read_text().splitlines()
    pins = [line.split("==") for line in lines if not line.startswith("#")]
    return {canonicalize_name(name): version for name, version in pins}


@pytest.mark.parametrize(
    ("file", "extras"), [("constraints.txt", ["dev", "envpool"]), ("constraints-vllm.txt", ["vllm", "vision"])]
)
def test_every_requirement_is_pinned_to_a_version_that_it_allows(file, extras):
    pins = pins_in(file)
    wanted = list(PROJECT["dependencies"])
    for extra in extras:
        wanted += PROJECT["optional-dependencies"][extra]
    for requirement in map(Requirement, wanted):
        assert pins[canonicalize_name(requirement.name)] in requirement.specifier, requirement


def test_vllms_environment_has_jax_for_a_gpu():
    assert "jax[cuda13]" in PROJECT["optional-dependencies"]["vllm"]
    pins = pins_in("constraints-vllm.txt")
    assert pins["jax-cuda13-plugin"] == pins["jaxlib"]
