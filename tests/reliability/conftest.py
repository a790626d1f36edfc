import functools
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.ops.studies.clip.tiny import tiny_encoder
from tests.reliability.every_asset import build_further, build_main


class Stored(NamedTuple):
    home: Path
    artifacts: list
    build: Callable  # is given a home


@pytest.fixture(scope="session")
def main_study(tmp_path_factory):
    home = tmp_path_factory.mktemp("main")
    return Stored(home, build_main(home), build_main)


@pytest.fixture(scope="session")
def further_studies(tmp_path_factory):
    home = tmp_path_factory.mktemp("further")
    build = functools.partial(build_further, encoder=tiny_encoder(tmp_path_factory.mktemp("encoder")))
    return Stored(home, build(home), build)
