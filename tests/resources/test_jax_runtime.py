import os
import subprocess
import sys
from types import SimpleNamespace

import jax
import numpy as np
import pytest

from ops.envs.loading import load_environment
from ops.envs.settings import CLASSIC, EnvSettings
from ops.envs.worlds import JaxVectorEnv
from ops.policies import sparsity
from ops.policies.flax_network import ActorCritic
from ops.policies.frame_networks import plain_convolution
from ops.randomness import key_for
from resources.jax_runtime import prepare_jax
from resources.runtime.xla_flags import CPU_FLAGS, settle_jax_variables
from tests.helpers import ROOT

XLAS_OWN = (
    "--xla_backend_extra_options=xla_cpu_small_while_loop_byte_threshold=1024 "
    "--xla_cpu_copy_insertion_use_region_analysis=false"
)


def random_play():
    worlds = JaxVectorEnv(
        load_environment(EnvSettings(name=CLASSIC), {}), [key_for("flags", slot) for slot in range(4)]
    )
    seen = []
    for actions in np.random.default_rng(0).integers(17, size=(200, 4)):
        worlds.step(actions)
        seen.append(worlds.observations)
    return np.array(seen)


def test_flags_are_added_once_and_a_users_own_win(monkeypatch):
    users_flag = XLAS_OWN.split()[0]
    monkeypatch.setenv("XLA_FLAGS", users_flag)
    prepare_jax()
    prepare_jax()
    flags = os.environ["XLA_FLAGS"].split()
    assert (flags[0], len(flags)) == (users_flag, len(CPU_FLAGS))


def test_a_convolution_is_left_to_eigen():
    frames, kernel = np.ones((256, 9, 9, 64), np.float32), np.ones((3, 3, 64, 64), np.float32)
    assert "ynn_fusion" not in jax.jit(plain_convolution).lower(frames, kernel).compile().as_text()


@pytest.mark.slow
def test_the_flags_change_no_observation(tmp_path):
    """XLA reads its flags once. This process has Craftline's, so XLA's own need another."""
    script = f"import sys, numpy; from {__name__} import random_play; numpy.save(sys.argv[1], random_play())"
    command = [sys.executable, "-c", script, tmp_path / "seen.npy"]
    subprocess.run(command, cwd=ROOT, env=os.environ | {"XLA_FLAGS": XLAS_OWN}, check=True)
    np.testing.assert_array_equal(random_play(), np.load(tmp_path / "seen.npy"))


def test_jax_is_set_up_before_craftax_starts_it():
    script = """
import os, jax._src.xla_bridge as bridge
bridge.backends = lambda: print(os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"], os.environ["XLA_FLAGS"]) or os._exit(0)
from ops.envs.craftax.constants import game_constants
game_constants("Craftax-Classic-Symbolic-v1")
"""
    unset = {name: value for name, value in os.environ.items() if not name.startswith("XLA_")}
    printed = subprocess.check_output([sys.executable, "-u", "-c", script], cwd=ROOT, env=unset, text=True).split()
    assert (printed[0], len(printed[1:])) == ("false", len(CPU_FLAGS))


def test_a_gpu_gets_the_dense_network(monkeypatch):
    network = ActorCritic(3, 8, 2)
    assert sparsity.can_narrow(network)
    monkeypatch.setattr(sparsity, "jax_device", lambda: SimpleNamespace(platform="gpu"))
    assert not sparsity.can_narrow(network)


_DRAWING = """
from resources.jax_runtime import prepare_jax
import jax
prepare_jax()
key = jax.random.split(jax.random.PRNGKey(1))[0]
print(jax.random.normal(key, (3,)) * jax.numpy.ones((2, 3), int), jax.random.categorical(key, jax.numpy.zeros(99)))
"""


@pytest.mark.slow
@pytest.mark.parametrize("before", ["", "import jax"], ids=["in a command", "in a notebook that has started JAX"])
def test_no_variable_of_the_shell_changes_what_jax_draws(capsys, before):
    exec(_DRAWING, {})
    variables = {
        "JAX_ENABLE_X64": "1",
        "JAX_THREEFRY_PARTITIONABLE": "0",
        "JAX_DEFAULT_PRNG_IMPL": "rbg",
        "JAX_RANDOM_SEED_OFFSET": "7",
        "JAX_NUMPY_RANK_PROMOTION": "raise",
        "JAX_NUMPY_DTYPE_PROMOTION": "strict",
    }
    command = [sys.executable, "-c", before + _DRAWING]
    assert subprocess.check_output(command, cwd=ROOT, env=os.environ | variables, text=True) == capsys.readouterr().out


def test_only_variables_that_leave_results_alone_reach_jax(monkeypatch):
    kept = {"JAX_PLATFORMS": "cpu", "JAX_COMPILATION_CACHE_DIR": "/compiled", "JAX_NUM_CPU_DEVICES": "2"}
    flags = "--xla_cpu_enable_fast_math=true --xla_dump_to=/dumps"
    monkeypatch.setattr(os, "environ", kept | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "1", "XLA_FLAGS": flags})
    settle_jax_variables()
    assert {name: value for name, value in os.environ.items() if name.startswith("JAX_")} == kept
    assert os.environ["XLA_FLAGS"].split() == ["--xla_dump_to=/dumps"]
