"""Observations a second turned into the text of the `full` template's scene."""

from collections import defaultdict

import numpy as np

from benchmarks.speed.race import Rounds
from benchmarks.speed.storage import first_shard
from benchmarks.speed.workload import Workload
from ops.envs.craftax.layout import DIRECTIONS, Layout, layout_of
from ops.envs.craftax.scenes import belongings_line, describe, status_line, words


def first_block(workload: Workload) -> tuple[np.ndarray, Layout]:
    shard = first_shard(workload)
    return shard.codec.unpack(shard.packed(shard.blocks()[0])), layout_of(shard.environment)


def baseline(workload: Workload) -> Rounds:
    observations, layout = first_block(workload)
    while True:
        yield len([describe_by_tile(observation, layout) for observation in observations])


def craftline(workload: Workload) -> Rounds:
    observations, layout = first_block(workload)
    while True:
        yield len([scene.text for scene in describe(observations, layout)])


def describe_by_tile(observation: np.ndarray, layout: Layout) -> str:
    """The same text as `Scene.text`."""
    blocks = defaultdict(list)
    items = defaultdict(list)
    creatures = defaultdict(list)
    first_item = len(layout.blocks)
    first_creature = len(layout.blocks) + len(layout.items)
    for tile, (row, col) in zip(observation[: layout.map_size].reshape(layout.tiles, -1), layout.places, strict=True):
        place, block = f"({row},{col})", tile[:first_item].argmax()
        blocks[block if tile[block] else first_item].append(place)
        if layout.items and (item := tile[first_item:first_creature].argmax()):
            items[item].append(place)
        for creature in tile[first_creature : first_creature + len(layout.creatures)].nonzero()[0]:
            creatures[creature].append(place)

    def listing(places: dict, names: tuple[str, ...]) -> str:
        return ", ".join(f"{words(names[kind])} {' '.join(places[kind])}" for kind in sorted(places))

    grounds = (*layout.blocks, "unlit")
    commonest = max(sorted(blocks), key=lambda kind: len(blocks[kind]))
    del blocks[commonest]
    lines = [
        *_player(observation[layout.map_size :].tolist(), layout),
        f"Creatures: {listing(creatures, layout.creatures) or 'none'}.",
        *([f"Items: {listing(items, layout.items) or 'none'}."] if layout.items else []),
        f"Blocks: {listing(blocks, grounds)}{', all else' if blocks else 'all'} {words(grounds[commonest])}.",
    ]
    return "\n".join(lines)


def _player(columns: list[float], layout: Layout) -> tuple[str, str]:
    groups: dict[str, dict] = defaultdict(dict)
    for value, column in zip(layout.values, columns, strict=True):
        number = (column * value.scale) ** value.power
        number = round(number, 4) if value.kind == "real" else round(number)
        groups[value.group][value.name] = bool(number) if value.kind == "flag" else number
    facing = next((name for name in DIRECTIONS if groups["direction"][name]), None)
    return status_line(groups["status"] | {"direction": facing}), belongings_line(groups["inventory"])
