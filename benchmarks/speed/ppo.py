"""The benchmark `ppo` measures the game's steps a second in training. A round is one rollout and its update."""

import jax

from benchmarks.speed.dense_ppo import DensePpo
from benchmarks.speed.race import Rounds
from benchmarks.speed.workload import Workload
from ops.algorithms.ppo.ppo_policy import PpoTrainer
from ops.envs.loading import load_environment

_SETTLING_UPDATES = 20


def baseline(workload: Workload) -> Rounds:
    """Train with the usual dense PPO."""
    experiment = workload.experiment()
    ppo = DensePpo(experiment.env.name, experiment.ppo)
    state = ppo.start(0)
    while True:
        state, _ = jax.block_until_ready(ppo.train_once(state))
        yield experiment.ppo.steps_per_update


def craftline(workload: Workload) -> Rounds:
    """Train with Craftline's PPO."""
    experiment = workload.experiment()
    trainer = PpoTrainer(load_environment(experiment.env, {}), experiment.ppo, seed=0)

    # The first updates have seen few of the observation's columns and ended few episodes, so they are too fast.
    if not workload.is_quick:
        for _ in range(_SETTLING_UPDATES):
            trainer.train_once()

    while True:
        trainer.train_once()
        yield experiment.ppo.steps_per_update
