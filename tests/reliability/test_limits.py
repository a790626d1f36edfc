"""Past each limit the refusal is clear, and needs little memory or processor time."""

import io
import json
import subprocess
import sys
import tempfile
import zipfile
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
import requests
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from assets.planner.plan import AssetPartition, Step
from ops.algorithms.ppo.settings import PpoSettings
from ops.data.imports import archive
from ops.data.returns import bootstrap_discount, return_to_go
from pipeline import BadInput
from pipeline.web.guards import SameOriginMiddleware
from tests.helpers import CRAFTLINE

ALIASES = "sweep:\n  seed: &a0 [0, 1]\n" + "".join(
    f"  awr.{key}: &a{n + 1} [{', '.join([f'*a{n}'] * 30)}]\n"
    for n, key in enumerate(["beta", "steps", "width", "depth", "batch_size", "learning_rate"])
)
EXPERIMENTS = {
    "larger than 1 MiB": "# " + "x" * (1 << 20),
    "nested too deeply": "seed: " + "[" * 100_000,
    "Remove the nesting": ALIASES,
    "unknown key awr.awr": "awr: &again {awr: *again}",
    "more than 256 variants": "sweep:\n"
    + "".join(f"  {key}: {list(range(1, 1000))}\n" for key in ("seed", "awr.steps", "awr.width")),
    "more than 16 files deep": "extends: 1.yaml",
}


def capped(*arguments, cwd):
    """With 1 GB for data and 20 s of the processor, which holds on a busy machine too."""
    limits = ["prlimit", f"--data={1 << 30}", "--cpu=20"]
    done = subprocess.run([*limits, CRAFTLINE, *arguments, "--json"], capture_output=True, text=True, cwd=cwd)
    assert done.returncode == 2, done.stderr
    return json.loads(done.stdout)["error"]["message"]


@pytest.mark.slow
@pytest.mark.parametrize("message", EXPERIMENTS)
def test_an_experiment_file_past_a_limit(tmp_path, message):
    (tmp_path / "study.yaml").write_text(EXPERIMENTS[message])
    for number in range(1, 30):
        (tmp_path / f"{number}.yaml").write_text(f"extends: {number + 1}.yaml")
    assert message in capped("config", "study.yaml", cwd=tmp_path)


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="RLIMIT_DATA covers all memory only on Linux")
@pytest.mark.parametrize(
    ("shape", "is_fortran", "stated_bytes", "message"),
    [
        ((8, 1345), False, 1 << 40, "unpacks to 1,024.0 GiB"),
        ((1 << 25, 1345), False, 0, "Split the file"),
        ((1 << 21, 1345), True, 0, "Split the file"),
    ],
)
def test_an_archive_past_a_limit(tmp_path, shape, is_fortran, stated_bytes, message):
    with zipfile.ZipFile(tmp_path / "trajectories_batch_000000.npz", "w", zipfile.ZIP_DEFLATED) as packed:
        for key in ("action", "reward", "done", "log_prob", "obs"):
            header = {"descr": "|u1", "fortran_order": is_fortran, "shape": shape if key == "obs" else shape[:1]}
            with packed.open(f"{key}.npy", "w") as member:
                np.lib.format.write_array_header_1_0(member, header)
                member.write(bytes(shape[0]))
        packed.infolist()[-1].file_size += stated_bytes or shape[0] * (shape[1] - 1)
    assert message in capped("import", ".", "--name=old", "--num-envs=1", cwd=tmp_path)


@given(
    arrays.arrays(
        st.sampled_from(["<f2", ">f4", "u1", "<i8", "?"]),
        arrays.array_shapes(min_dims=1, max_dims=3),
        elements=st.integers(0, 1),
    ),
    st.booleans(),
    st.integers(1, 200),
    st.integers(0, 10_000),
)
def test_the_npz_reader_agrees_with_numpy_and_a_changed_byte_never_changes_its_numbers(array, is_fortran, block, place):
    np.savez_compressed(file := io.BytesIO(), values=np.asfortranarray(array) if is_fortran else array)
    harmed = bytearray(file.getvalue())
    harmed[place % len(harmed)] ^= 0x10
    with pytest.MonkeyPatch.context() as patch, tempfile.TemporaryDirectory() as folder:
        patch.setattr(archive, "BLOCK_BYTES", block)
        path = Path(folder) / "steps.npz"
        path.write_bytes(file.getvalue())
        with archive.open_archive(path) as opened:
            np.testing.assert_array_equal(opened.read_all("values"), array)
        path.write_bytes(harmed)
        with suppress(BadInput), archive.open_archive(path) as opened:
            np.testing.assert_array_equal(opened.read_all("values"), array)


@given(st.lists(st.floats(-100, 100, width=32), min_size=1, max_size=40), st.floats(0, 1), st.booleans())
def test_returns_obey_bellmans_equation_through_the_last_observation(rewards, gamma, terminated):
    last_value = 7.0
    targets = return_to_go(np.array(rewards), gamma) + bootstrap_discount(len(rewards), terminated, gamma) * last_value
    following = [*targets[1:], 0 if terminated else last_value]
    np.testing.assert_allclose(targets, np.array(rewards) + gamma * np.array(following), atol=1e-9)


PPO = st.fixed_dictionaries(
    {},
    optional={
        "width": st.integers(511, 513),
        "gamma": st.sampled_from([0.0, -0.0, 0.99, 1]),
        "memory": st.integers(0, 1),
    },
)


@given(PPO, PPO)
def test_fingerprints_are_equal_exactly_when_the_settings_are_however_they_are_typed(first, second):
    typed = {key: f"{value:e}" for key, value in reversed(second.items())}
    steps = [Step(AssetPartition("ppo_policy", None), PpoSettings(**values), (), {}) for values in (first, typed)]
    defaults = {"width": 512, "gamma": 0.99, "memory": 0}
    assert (steps[0].fingerprint == steps[1].fingerprint) == (defaults | first == defaults | second)


@pytest.mark.parametrize("kind", ["http", "websocket"])
@pytest.mark.parametrize(
    ("headers", "is_served"),
    [
        ({}, True),
        ({"origin": "http://127.0.0.1:3000", "sec-fetch-site": "same-origin"}, True),
        ({"host": "localhost:9000", "origin": "http://localhost:9000"}, True),
        ({"sec-fetch-site": "cross-site", "sec-fetch-dest": "document"}, True),
        ({"sec-fetch-site": "cross-site", "sec-fetch-dest": "image"}, False),
        ({"origin": "http://127.0.0.1:8888"}, False),
        ({"origin": "null"}, False),
        ({"host": "example.invalid", "origin": "http://example.invalid"}, False),
        ({"host": "["}, False),
    ],
)
def test_a_local_page_serves_only_itself_and_links_to_it(kind, headers, is_served):
    reached, sent = [], []

    async def app(*_):
        reached.append(True)

    async def send(message):
        sent.append(message)

    raw = [(key.encode(), value.encode()) for key, value in ({"host": "127.0.0.1:3000"} | headers).items()]
    ran = SameOriginMiddleware(app)({"type": kind, "path": "/", "headers": raw}, None, send)
    with suppress(StopIteration):  # nothing in it waits, so it needs no event loop
        ran.send(None)
    assert (bool(reached), bool(sent)) == (is_served, not is_served)


def test_a_local_page_refuses_a_long_or_foreign_request(tmp_path):
    with subprocess.Popen(
        [CRAFTLINE, "prefer", "--home", tmp_path, "--json"], stdout=subprocess.PIPE, text=True
    ) as page:
        try:
            url, look = json.loads("".join(page.stdout.readline() for _ in range(3)))["url"], b'{"look": true}'
            assert requests.post(url, look).json() == {"query": None}
            assert requests.post(url, look + b" " * (1 << 16)).status_code == 413
            assert requests.post(url, b"[" * 60_000).status_code == 400
            assert requests.post(url, look, headers={"Origin": "http://example.invalid"}).status_code == 403
        finally:
            page.terminate()
