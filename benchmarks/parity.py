"""Do the fast learners earn what the plain ones do, in as many steps? On the full game, with narrow towers."""

import collections
import itertools
from pathlib import Path

import numpy as np

from benchmarks.speed.race import apart
from benchmarks.speed.workload import Workload
from ops.display.text import table

SEEDS = (0, 1, 2)
PPO = "ppo={total_steps: 65536, width: 64, learning_rate: 1e-3}"
AWR = (
    "awr={width: 64, learning_rate: 1e-3, seeds: [0, 1, 2], beta: 10, early_stopping: false}",
    "evaluation.episodes=64",
)
LATE_UPDATES = 4


def parity(folder: Path) -> None:
    from scipy.stats import ttest_ind

    workload, rows = Workload(folder, is_quick=False), []
    for learner in ("ppo", "awr"):
        plain, fast = (apart(f"benchmarks.parity:{kind}_{learner}", workload) for kind in ("plain", "fast"))
        low, high = ttest_ind(fast, plain, equal_var=False).confidence_interval()
        listed = (", ".join(f"{value:.2f}" for value in returns) for returns in (plain, fast))
        rows.append((learner, *listed, f"{np.mean(fast) - np.mean(plain):.2f} ({low:.2f} to {high:.2f})"))
    print(table(("learner", "plain, by seed", "Craftline", "difference (95% interval)"), rows))
    print(f"random play: {apart('benchmarks.parity:evaluated', workload, 'random/0'):.2f}")


def plain_ppo(workload: Workload) -> list[float]:
    """For each seed, the mean return of the episodes that ended in the last updates."""
    from benchmarks.speed.dense_ppo import DensePpo

    experiment, returns = workload.experiment(PPO), []
    ppo = DensePpo(experiment.env.name, experiment.ppo)
    for seed in SEEDS:
        state = ppo.start(seed)
        late = collections.deque(maxlen=LATE_UPDATES)
        for _ in range(experiment.ppo.updates):
            state, finished = ppo.train_once(state)
            late.append(finished)
        episodes, total = np.sum(late, axis=0)
        returns.append(total / episodes)
    return returns


def fast_ppo(workload: Workload) -> list[float]:
    from ops.policies.card import CURVES
    from resources.store.tables import read_table

    policies = [workload.artifact("ppo_policy", None, PPO, f"seed={seed}") for seed in SEEDS]
    curves = [read_table(policy, CURVES).tail(LATE_UPDATES).drop_nulls() for policy in policies]
    return [np.average(curve["episode_return"], weights=curve["episodes"]) for curve in curves]


def plain_awr(workload: Workload) -> list[float]:
    import torch

    from benchmarks.speed.dense_awr import dense_awr
    from ops.envs.loading import load_environment
    from ops.evaluation.agents import ReactiveAgent
    from ops.evaluation.episodes import play_worlds
    from ops.policies.card import PolicyCard
    from ops.policies.torch_network import OfflineNetwork
    from ops.randomness import sample_actions

    experiment = workload.experiment(*AWR)
    card = PolicyCard.read(workload.artifact("awr_policy", "baseline/0", *AWR))

    def earned(seed: int) -> float:
        network = OfflineNetwork(card, seed)
        losses = dense_awr(network, experiment.awr, workload.all("trajectories"), workload.all("returns"), seed)
        collections.deque(itertools.islice(losses, experiment.awr.steps), maxlen=0)
        network.cpu().requires_grad_(False)
        agent = ReactiveAgent(
            lambda seen, noise: sample_actions(network.logits(torch.tensor(seen), None).numpy(), noise), seed
        )
        rows = play_worlds(load_environment(experiment.env, {}), agent, experiment.evaluation)
        return np.mean([row["return"] for row in rows])

    return list(map(earned, SEEDS))


def fast_awr(workload: Workload) -> list[float]:
    return [evaluated(workload, f"baseline/{seed}") for seed in SEEDS]


def evaluated(workload: Workload, player: str) -> float:
    from ops.evaluation.settings import EPISODES
    from resources.store.tables import read_table

    return read_table(workload.artifact("evaluation", player, *AWR), EPISODES)["return"].mean()
