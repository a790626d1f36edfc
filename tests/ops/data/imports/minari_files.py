"""Play that Minari's own collector records."""

import minari

from pipeline import open_trajectories


def play(env, seeds, options=None, **storing):
    """Return a collector with one episode of random actions for each seed."""
    collector = minari.DataCollector(env, **storing)
    for seed in seeds:
        collector.action_space.seed(seed or 0)
        collector.reset(seed=seed, options=options)
        while not any(collector.step(collector.action_space.sample())[2:4]):
            pass
    return collector


def stored(paths):
    return [episode for path in paths for episode in open_trajectories(path).episodes()]
