"""The studies import `Rollout` and `Minibatch` from here. Both are defined in `ppo.py`."""

from ops.algorithms.ppo.ppo import Minibatch, Rollout

__all__ = ["Minibatch", "Rollout"]
