"""What the probes try to read, from a symbolic observation."""

import numpy as np

from ops.envs.craftax.decoder import decode
from ops.envs.craftax.layout import is_hostile, layout_of
from ops.probes.ridge import Target

THREAT_DISTANCE = 3


def scene_targets(observations: np.ndarray, environment: str) -> dict[str, Target]:
    layout = layout_of(environment)
    decoded = decode(observations, layout)
    names = [value.name for value in layout.values]
    is_near = [abs(row) + abs(col) <= THREAT_DISTANCE for row, col in layout.places]
    creatures = decoded.creatures.as_masks(len(decoded), len(layout.creatures), layout.tiles)
    threats = creatures[:, list(map(is_hostile, layout.creatures))][:, :, is_near]
    return {
        "health": Target(decoded.values[:, [names.index("health")]]),
        "inventory": Target(decoded.values[:, [value.group == "inventory" for value in layout.values]]),
        "threats": Target(threats.sum(axis=(1, 2), dtype=float)[:, None]),
    }
