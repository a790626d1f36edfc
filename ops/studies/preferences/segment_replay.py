"""Pictures and descriptions of past segments. Few are ever wanted, so they come from playing the actions again."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ops.algorithms.host_envs import HostEnvs
from ops.envs.vector import VectorEnv
from ops.studies.preferences.episodes import Pair

PICTURE_SIDE = 240

Look = Callable[[VectorEnv, np.ndarray], Sequence[Any]]


def pictures(envs: VectorEnv, slots: np.ndarray) -> list[Any]:
    from PIL import Image, ImageOps

    return [ImageOps.contain(Image.fromarray(frame), (PICTURE_SIDE,) * 2) for frame in envs.pictures(slots)]


def descriptions(envs: VectorEnv, slots: np.ndarray) -> list[str]:
    return [told.details or told.text for told in envs.describe(slots)]


@dataclass(frozen=True)
class SegmentReplayer:
    reopen: Callable[[], HostEnvs]  # the training worlds, as they began
    history: Sequence[np.ndarray]

    def of(self, pairs: Sequence[Pair], moments: int, look: Look) -> list[list[list[Any]]]:
        """For each segment of each pair, what `look` gives at evenly spaced steps that end with the last."""
        length = pairs[0][0].stop - pairs[0][0].start
        offsets = np.unique(np.linspace(length - 1, 0, moments).round().astype(int)).tolist()
        places = [[[(s.episode.first_step + s.start + n, s.episode.slot) for n in offsets] for s in p] for p in pairs]
        wanted: defaultdict[int, set[int]] = defaultdict(set)
        seen: dict[tuple[int, int], Any] = {}
        worlds = self.reopen()
        for step, slot in (place for pair in places for segment in pair for place in segment):
            wanted[step].add(slot)
        for step, actions in enumerate(self.history[: max(wanted) + 1]):
            if slots := sorted(wanted.get(step, ())):
                seen |= zip(((step, slot) for slot in slots), look(worlds.envs, np.array(slots)), strict=True)
            worlds.step(actions)
        return [[[seen[place] for place in segment] for segment in pair] for pair in places]
