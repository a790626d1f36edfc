import os
import subprocess
import sys

import pytest

from pipeline import BadInput
from tests.helpers import ROOT, build

# The number of devices is fixed when JAX starts, so this needs a process of its own.
ON_FOUR_DEVICES = """
import jax
import numpy as np
from ops.policies import sparsity
from ops.algorithms.ppo.ppo import Devices
from ops.algorithms.ppo.settings import PpoSettings
from ops.algorithms.ppo.ppo_policy import PpoTrainer
from tests.helpers import toy_environment

assert Devices.choose(PpoSettings(num_envs=6, rollout_steps=16), "cpu", None).mesh.size == 3
settings = PpoSettings(num_envs=16, rollout_steps=16, total_steps=1024, width=16, learning_rate=3e-3)
env = toy_environment("WideSigns", time_limit=6)
one, four, resumed = (PpoTrainer(env, settings, 0, Devices.choose(settings, "cpu", n)) for n in (1, None, 4))
for _ in range(3):
    one.train_once()
    four.train_once()
assert sparsity.columns_to_train(four.train_state.optimiser_state, four._rollout_state.worlds.observations) is not None
assert [len(shard.data) for shard in four._rollout_state.worlds.observations.addressable_shards] == [4] * 4

resumed.load_state_dict(one.state_dict(), list(one.curve))
for trainer in (one, four, resumed):
    trainer.train_once()
for trainer in (four, resumed):
    assert [point["episodes"] for point in trainer.curve] == [point["episodes"] for point in one.curve]
    jax.tree.map(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), trainer.train_state, one.train_state)
"""


@pytest.mark.slow
def test_four_devices_share_the_worlds_and_learn_what_one_does():
    environment = os.environ | {"JAX_NUM_CPU_DEVICES": "4", "JAX_PLATFORMS": "cpu"}
    command = [sys.executable, "-c", ON_FOUR_DEVICES]
    done = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


def test_more_devices_than_there_are_is_refused(tmp_path):
    with pytest.raises(BadInput, match=r"execution.ppo_devices is 64, but JAX finds"):
        build(tmp_path, "execution.ppo_devices=64", until="ppo_policy")
