"""States in a sentence or two. A `Description` is short, since CLIP reads 77 tokens and SigLIP 64."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ops.envs.craftax.scenes import Scene
from ops.envs.vector import Description

# MiniGrid's encoding of a cell, as (object, colour, state).
_OBJECTS = {4: "door", 5: "key", 6: "ball", 7: "box", 8: "goal", 9: "lava"}
_COLOURS = ("red", "green", "blue", "purple", "yellow", "grey")
_DOORS, _HEADINGS = ("open", "closed", "locked"), ("right", "down", "left", "up")
_WALL, _AGENT, _MOST_THINGS = 2, 10, 3
_GROUND = ("grass", "path", "sand", "out_of_bounds", "darkness", "fire_grass", "ice_grass")

# Addresses in the console's RAM, as listed by Anand et al., "Unsupervised State Representation Learning in Atari".
ATARI_RAM = {
    "Pong-v5": {"player_y": 51, "enemy_y": 50, "ball_x": 49, "ball_y": 54},
    "Breakout-v5": {"player_x": 72, "ball_x": 99, "ball_y": 101},
    "Seaquest-v5": {"player_x": 70, "player_y": 97, "oxygen": 102, "divers": 62},
}
_ROWS = ("top", "upper middle", "middle", "lower middle", "bottom")
_COLUMNS = ("far left", "left", "centre", "right", "far right")


def describe_minigrid(state: Any) -> Description:
    x, y = state.agent_pos
    grid = np.reshape(state.grid, (state.width, state.height, 3))
    cells = [(int(a) - x, int(b) - y, *grid[a, b]) for a, b in np.argwhere(np.isin(grid[..., 0], list(_OBJECTS)))]
    held = f", holding a {_COLOURS[state.carrying_color]} {_OBJECTS[state.carrying_type]}" if state.has_carrying else ""
    parts = [f"The agent faces {_HEADINGS[state.agent_dir]}{held}."]
    for right, down, kind, colour, door in sorted(cells, key=lambda c: abs(c[0]) + abs(c[1]))[:_MOST_THINGS]:
        name = f"{_DOORS[door]} " * (_OBJECTS[kind] == "door") + f"{_COLOURS[colour]} {_OBJECTS[kind]}"
        parts.append(f"The {name} is {_offset(down, right)}.")
    heading = {f"faces_{name}": float(state.agent_dir == number) for number, name in enumerate(_HEADINGS)}
    return Description(" ".join(parts), {"column": x, "row": y, **heading, "is_carrying": float(state.has_carrying)})


def describe_minigrid_view(observation: Mapping[str, Any]) -> str:
    """Only what the agent is shown.

    In its own view it stands at the bottom centre, where what it carries is drawn. A whole map shows it as a cell.
    """
    grid = observation["image"]
    x, y, is_whole_map = len(grid) // 2, grid.shape[1] - 1, _AGENT in grid[..., 0]
    if is_whole_map:
        [heading] = grid[grid[..., 0] == _AGENT, 2]
        grid = np.rot90(grid, 3 - int(heading))  # so that it faces up
        [(x, y)] = np.argwhere(grid[..., 0] == _AGENT).tolist()

    def thing(kind: int, colour: int, door: int) -> str:
        return f"{_DOORS[door]} " * (_OBJECTS[kind] == "door") + f"{_COLOURS[colour]} {_OBJECTS[kind]}"

    def place(ahead: int, right: int) -> str:
        ways = [(abs(ahead), "ahead" if ahead > 0 else "behind"), (abs(right), "right" if right > 0 else "left")]
        return " and ".join(f"{steps} {way}" for steps, way in ways if steps)

    cells = [(y - b, a - x, grid[a, b]) for a, b in np.argwhere(np.isin(grid[..., 0], list(_OBJECTS))).tolist()]
    cells.sort(key=lambda cell: abs(cell[0]) + abs(cell[1]))
    seen = [f"{thing(*cell)} {place(ahead, right)}" for ahead, right, cell in cells if ahead or right]
    seen += [f"wall {y - row} ahead" for row in np.flatnonzero(grid[x, :y, 0] == _WALL)[-1:]]
    held = thing(*grid[x, y]) if grid[x, y, 0] in _OBJECTS else "nothing"
    carrying = "" if is_whole_map else f"Carrying: {held}\n"
    return f"Mission: {observation['mission']}\n{carrying}In view: {'; '.join(seen) or 'nothing'}"


def describe_numbers(observation: Any, name: str = "Observation") -> str:
    """For a game that has no words of its own."""
    if isinstance(observation, Mapping | tuple):
        parts = observation.items() if isinstance(observation, Mapping) else enumerate(observation)
        return "\n".join(describe_numbers(part, f"{name} {key}") for key, part in parts)
    values = [f"{value:.3g}" if isinstance(value, float) else str(value) for value in np.ravel(observation).tolist()]
    return f"{name}: {', '.join(values)}"


def describe_craftax(scene: Scene) -> Description:
    things = [thing for thing in (*scene.creatures, *scene.items, *scene.blocks) if thing["name"] not in _GROUND]
    nearest: dict[str, str] = {}
    for thing in sorted(things, key=lambda thing: abs(thing["row"]) + abs(thing["col"])):
        nearest.setdefault(thing["name"].replace("_", " "), _offset(thing["row"], thing["col"]))
    held = [f"{count} {name.replace('_', ' ')}" for name, count in scene.inventory.items() if count][:_MOST_THINGS]
    parts = [f"The player faces {scene.status['direction']}, with {', '.join(held) or 'nothing'}."]
    parts += [f"{name.capitalize()} is {place}." for name, place in list(nearest.items())[:_MOST_THINGS]]
    facts = {name: float(scene.status[name]) for name in ("health", "food", "drink", "light_level")}
    return Description(
        " ".join(parts), facts | {"wood": scene.inventory["wood"], "sees_tree": "tree" in nearest}, scene.brief
    )


def describe_atari(name: str, ram: Sequence[int]) -> Description:
    at = {part: ram[address] for part, address in ATARI_RAM[name].items()}
    if name == "Seaquest-v5":
        row = _band(at["player_y"], 13, 109, _ROWS)
        column = _band(at["player_x"], 21, 135, _COLUMNS)
        oxygen = _band(at["oxygen"], 0, 65, ("little", "some", "plenty of"))
        text = f"The submarine is at the {row}, {column}, with {oxygen} oxygen and {at['divers']} divers."
    elif name == "Pong-v5":
        text = f"The player's paddle is at the {_band(at['player_y'], 38, 204, _ROWS)}. "
        ball = f"The ball is at the {_band(at['ball_y'], 44, 208, _ROWS)}, {_band(at['ball_x'], 50, 206, _COLUMNS)}."
        text += ball if at["ball_y"] else "The ball is out of play."
    else:
        text = f"The paddle is at the {_band(at['player_x'], 55, 192, _COLUMNS)}. "
        ball = f"The ball is at the {_band(at['ball_y'], 22, 208, _ROWS)}, {_band(at['ball_x'], 57, 200, _COLUMNS)}."
        text += ball if at["ball_y"] else "The ball is out of play."
    return Description(text, {part: float(value) for part, value in at.items()})


def _band(value: int, low: int, high: int, names: Sequence[str]) -> str:
    return names[min(max((value - low) * len(names) // (high - low), 0), len(names) - 1)]


def _offset(down: int, right: int) -> str:
    ways = [(abs(down), "down" if down > 0 else "up"), (abs(right), "right" if right > 0 else "left")]
    return " and ".join(f"{steps} {way}" for steps, way in ways if steps) or "here"
