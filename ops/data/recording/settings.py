"""A game that was played by hand is stored as its world's key and its actions.

`craftline record` makes such games. The *key* is the JAX random key that decides the game's map and all its luck.
"""

from ops.envs.settings import EnvSettings
from ops.settings import Settings

EXAMPLES = "examples.jsonl"  # the steps that the person marked, for `player.examples`


class RecordedGame(Settings):
    """A recorded game holds enough to replay it exactly."""

    env: EnvSettings
    key: tuple[int, int]  # of the world
    actions: str  # two hexadecimal digits for each
    rewards_digest: str  # shows that a replay went the same way
