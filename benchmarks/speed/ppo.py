"""PPO's steps a second. A round is one rollout and its update."""

import jax

from benchmarks.speed.dense_ppo import DensePpo
from benchmarks.speed.race import Rounds
from benchmarks.speed.workload import Workload
from ops.algorithms.ppo.ppo_policy import PpoTrainer
from ops.envs.loading import load_environment

SETTLING_UPDATES = 20


def baseline(workload: Workload) -> Rounds:
    experiment = workload.experiment()
    ppo = DensePpo(experiment.env.name, experiment.ppo)
    state = ppo.start(0)
    while True:
        state, _ = jax.block_until_ready(ppo.train_once(state))
        yield experiment.ppo.steps_per_update


def craftline(workload: Workload) -> Rounds:
    experiment = workload.experiment()
    trainer = PpoTrainer(load_environment(experiment.env, {}), experiment.ppo, seed=0)
    # The first updates have seen few columns and ended few episodes, which would flatter us.
    for _ in range(0 if workload.is_quick else SETTLING_UPDATES):
        trainer.train_once()
    while True:
        trainer.train_once()
        yield experiment.ppo.steps_per_update
