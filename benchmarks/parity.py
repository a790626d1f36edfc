"""The benchmark `parity` asks whether Craftline's fast learners earn what the plain ones do, in as many steps.

It plays the full game, with narrow networks. Each learner runs in a process of its own, and is imported only there.
"""

import collections
from pathlib import Path

import numpy as np

from benchmarks.speed.race import call_in_fresh_process
from benchmarks.speed.workload import Workload
from ops.display.text import table

_SEEDS = (0, 1, 2)
_PPO = "ppo={total_steps: 65536, width: 64, learning_rate: 1e-3}"
_AWR = (
    "awr={width: 64, learning_rate: 1e-3, seeds: [0, 1, 2], beta: 10, early_stopping: false}",
    "evaluation.episodes=64",
)
_LATE_UPDATES = 4


def parity(folder: Path) -> None:
    """Print each learner's returns by seed, plain and fast, with Welch's interval for their difference."""
    from scipy.stats import ttest_ind

    workload = Workload(folder, is_quick=False)
    rows = []
    for learner in ("ppo", "awr"):
        plain = call_in_fresh_process(f"benchmarks.parity:plain_{learner}", workload)
        fast = call_in_fresh_process(f"benchmarks.parity:fast_{learner}", workload)
        low, high = ttest_ind(fast, plain, equal_var=False).confidence_interval()
        difference = f"{np.mean(fast) - np.mean(plain):.2f} ({low:.2f} to {high:.2f})"
        rows.append((learner, _listed(plain), _listed(fast), difference))
    print(table(("learner", "plain, by seed", "Craftline", "difference (95% interval)"), rows))

    random_return = call_in_fresh_process("benchmarks.parity:mean_return", workload, "random/0")
    print(f"random play: {random_return:.2f}")


def _listed(returns: list[float]) -> str:
    return ", ".join(f"{value:.2f}" for value in returns)


def plain_ppo(workload: Workload) -> list[float]:
    """Train the usual PPO with each seed, and return the mean return of the episodes that ended in its last updates."""
    from benchmarks.speed.dense_ppo import DensePpo

    experiment = workload.experiment(_PPO)
    ppo = DensePpo(experiment.env.name, experiment.ppo)
    mean_returns = []
    for seed in _SEEDS:
        state = ppo.start(seed)
        late_updates = collections.deque(maxlen=_LATE_UPDATES)
        for _ in range(experiment.ppo.updates):
            state, episodes_and_total = ppo.train_once(state)
            late_updates.append(episodes_and_total)
        episodes, total_return = np.sum(late_updates, axis=0)
        mean_returns.append(total_return / episodes)
    return mean_returns


def fast_ppo(workload: Workload) -> list[float]:
    """Train Craftline's PPO with each seed, and return the mean return of the episodes in its last updates."""
    from ops.policies.card import CURVES
    from resources.store.tables import read_table

    mean_returns = []
    for seed in _SEEDS:
        policy = workload.artifact("ppo_policy", None, _PPO, f"seed={seed}")
        late_updates = read_table(policy, CURVES).tail(_LATE_UPDATES).drop_nulls()
        mean_returns.append(np.average(late_updates["episode_return"], weights=late_updates["episodes"]))
    return mean_returns


def plain_awr(workload: Workload) -> list[float]:
    """Train the usual AWR with each seed, and return each policy's mean return on the evaluation worlds."""
    import torch

    from benchmarks.speed.dense_awr import dense_awr
    from ops.envs.loading import load_environment
    from ops.evaluation.agents import ReactiveAgent
    from ops.evaluation.episodes import play_worlds
    from ops.policies.card import PolicyCard
    from ops.policies.torch_network import OfflineNetwork
    from ops.randomness import sample_actions

    experiment = workload.experiment(*_AWR)
    card = PolicyCard.read(workload.artifact("awr_policy", "baseline/0", *_AWR))

    def train_and_evaluate(seed: int) -> float:
        network = OfflineNetwork(card, seed)
        losses = dense_awr(network, experiment.awr, workload.shards("trajectories"), workload.shards("returns"), seed)
        for _ in range(experiment.awr.steps):
            next(losses)
        network.cpu().requires_grad_(False)

        def act(observations: np.ndarray, generators: list[np.random.Generator]) -> np.ndarray:
            logits = network.logits(torch.tensor(observations), None).numpy()
            return sample_actions(logits, generators)

        agent = ReactiveAgent(act, seed)
        episodes = play_worlds(load_environment(experiment.env, {}), agent, experiment.evaluation)
        return np.mean([episode["return"] for episode in episodes])

    return [train_and_evaluate(seed) for seed in _SEEDS]


def fast_awr(workload: Workload) -> list[float]:
    """Train Craftline's AWR with each seed, and return each policy's mean return on the evaluation worlds."""
    return [mean_return(workload, f"baseline/{seed}") for seed in _SEEDS]


def mean_return(workload: Workload, policy: str) -> float:
    """Build the evaluation of a policy such as `baseline/0`, and return its mean return."""
    from ops.evaluation.settings import EPISODES
    from resources.store.tables import read_table

    return read_table(workload.artifact("evaluation", policy, *_AWR), EPISODES)["return"].mean()
