"""What a recorded game's shard is made from."""

from ops.envs.settings import EnvSettings
from ops.settings import Settings

EXAMPLES = "examples.jsonl"


class Played(Settings):
    """Enough to replay a game exactly."""

    env: EnvSettings
    key: tuple[int, int]
    actions: str  # two hexadecimal digits for each
    rewards_digest: str  # shows that a replay went the same way
