"""The benchmark `text` measures how many observations a second are turned into the scene of the template `full`."""

from collections import defaultdict

import numpy as np

from benchmarks.speed.race import Rounds
from benchmarks.speed.storage import first_shard
from benchmarks.speed.workload import Workload
from ops.envs.craftax.layout import DIRECTIONS, Layout, layout_of
from ops.envs.craftax.scenes import describe, inventory_text, status_line, with_spaces

_PlacesByKind = dict[int, list[str]]  # a kind is an index into the layout's names, and a place is `(row,column)`


def first_block(workload: Workload) -> tuple[np.ndarray, Layout]:
    """Return the observations (N, size) of the first block of episodes in the first shard, and their layout."""
    shard = first_shard(workload)
    observations = shard.codec.unpack(shard.packed(shard.blocks()[0]))
    return observations, layout_of(shard.environment)


def baseline(workload: Workload) -> Rounds:
    """Describe each observation with a Python loop over its tiles."""
    observations, layout = first_block(workload)
    while True:
        texts = [describe_by_tile(observation, layout) for observation in observations]
        yield len(texts)


def craftline(workload: Workload) -> Rounds:
    """Describe all the observations at once, as prompts are made."""
    observations, layout = first_block(workload)
    while True:
        texts = [scene.text for scene in describe(observations, layout)]
        yield len(texts)


def describe_by_tile(observation: np.ndarray, layout: Layout) -> str:
    """Return the same text as `Scene.text` for one observation (size,), by looking at each tile in turn."""
    blocks, items, creatures = _read_map(observation[: layout.map_size], layout)
    block_names = (*layout.blocks, "unlit")
    commonest_block = max(sorted(blocks), key=lambda kind: len(blocks[kind]))
    del blocks[commonest_block]

    lines = _player_lines(observation[layout.map_size :].tolist(), layout)
    lines.append(f"Creatures: {_listing(creatures, layout.creatures) or 'none'}.")
    if layout.items:
        lines.append(f"Items: {_listing(items, layout.items) or 'none'}.")
    the_rest = ", all else" if blocks else "all"
    lines.append(f"Blocks: {_listing(blocks, block_names)}{the_rest} {with_spaces(block_names[commonest_block])}.")
    return "\n".join(lines)


def _read_map(map_columns: np.ndarray, layout: Layout) -> tuple[_PlacesByKind, _PlacesByKind, _PlacesByKind]:
    """Return where each kind of block, of item and of creature is. A tile's columns are one-hot, in that order."""
    blocks: _PlacesByKind = defaultdict(list)
    items: _PlacesByKind = defaultdict(list)
    creatures: _PlacesByKind = defaultdict(list)
    first_item = len(layout.blocks)
    first_creature = len(layout.blocks) + len(layout.items)
    unlit = len(layout.blocks)  # a tile in the dark shows no block, and counts as one more kind

    for tile, (row, column) in zip(map_columns.reshape(layout.tiles, -1), layout.places, strict=True):
        place = f"({row},{column})"
        block = tile[:first_item].argmax()
        blocks[block if tile[block] else unlit].append(place)
        if layout.items:
            item = tile[first_item:first_creature].argmax()
            if item:  # the first kind is no item
                items[item].append(place)
        for creature in tile[first_creature : first_creature + len(layout.creatures)].nonzero()[0]:
            creatures[creature].append(place)
    return blocks, items, creatures


def _listing(places: _PlacesByKind, names: tuple[str, ...]) -> str:
    return ", ".join(f"{with_spaces(names[kind])} {' '.join(places[kind])}" for kind in sorted(places))


def _player_lines(columns: list[float], layout: Layout) -> list[str]:
    """Return the lines about the player's status and belongings, from the columns that follow the map."""
    groups: dict[str, dict] = defaultdict(dict)
    for value, column in zip(layout.values, columns, strict=True):
        number = (column * value.scale) ** value.power
        number = round(number, 4) if value.kind == "real" else round(number)
        groups[value.group][value.name] = bool(number) if value.kind == "flag" else number

    facing = next((name for name in DIRECTIONS if groups["direction"][name]), None)
    return [status_line(groups["status"] | {"direction": facing}), inventory_text(groups["inventory"])]
