"""These functions put a state of MiniGrid, Craftax or Atari, or any game's numbers, into a sentence or two.

The text of a `Description` is short, since CLIP reads 77 tokens and SigLIP 64.

The CLIP study embeds these texts, and the preferences study shows them to a model that judges clips. A `Description`
also has *facts*, a few numbers about the state that linear probes try to read from a policy's latent.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from ops.envs.craftax.scenes import Scene, with_spaces
from ops.envs.vector import Description

_MOST_THINGS = 3  # that a description lists

# MiniGrid encodes a cell as three numbers: its kind of object, its colour, and a door's state or the agent's heading.
_OBJECTS = {4: "door", 5: "key", 6: "ball", 7: "box", 8: "goal", 9: "lava"}
_WALL = 2
_AGENT = 10
_COLOURS = ("red", "green", "blue", "purple", "yellow", "grey")
_DOOR_STATES = ("open", "closed", "locked")
_HEADINGS = ("right", "down", "left", "up")

_CRAFTAX_GROUND = ("grass", "path", "sand", "out_of_bounds", "darkness", "fire_grass", "ice_grass")  # not worth naming

# Addresses in the console's RAM, as listed by Anand et al., "Unsupervised State Representation Learning in Atari".
ATARI_RAM = {
    "Pong-v5": {"player_y": 51, "enemy_y": 50, "ball_x": 49, "ball_y": 54},
    "Breakout-v5": {"player_x": 72, "ball_x": 99, "ball_y": 101},
    "Seaquest-v5": {"player_x": 70, "player_y": 97, "oxygen": 102, "divers": 62},
}
_SCREEN_ROWS = ("top", "upper middle", "middle", "lower middle", "bottom")
_SCREEN_COLUMNS = ("far left", "left", "centre", "right", "far right")


def describe_minigrid(state: Any) -> Description:
    """Describe envpool's debug state of a MiniGrid world: the heading, what is held, and the nearest objects."""
    agent_x, agent_y = state.agent_pos
    grid = np.reshape(state.grid, (state.width, state.height, 3))

    holding = ""
    if state.has_carrying:
        holding = f", holding a {_COLOURS[state.carrying_color]} {_OBJECTS[state.carrying_type]}"
    sentences = [f"The agent faces {_HEADINGS[state.agent_dir]}{holding}."]
    for x, y in _objects_nearest_first(grid, agent_x, agent_y)[:_MOST_THINGS]:
        sentences.append(f"The {_object_name(grid[x, y])} is {_offset_on_map(y - agent_y, x - agent_x)}.")

    facts = {"column": agent_x, "row": agent_y}
    for number, heading in enumerate(_HEADINGS):
        facts[f"faces_{heading}"] = float(state.agent_dir == number)
    facts["is_carrying"] = float(state.has_carrying)
    return Description(" ".join(sentences), facts)


def describe_minigrid_view(observation: Mapping[str, Any]) -> str:
    """Describe a MiniGrid observation from Gymnasium, using only what the agent is shown.

    In a partial view the agent stands at the bottom centre, facing up, and what it carries is drawn in its cell. A
    whole map has a cell for the agent itself, and doesn't show what it carries.
    """
    grid = observation["image"]  # (width, height, 3)
    is_whole_map = _AGENT in grid[..., 0]
    if is_whole_map:
        [heading] = grid[grid[..., 0] == _AGENT, 2]
        grid = np.rot90(grid, 3 - int(heading))  # so that the agent faces up
        [(agent_x, agent_y)] = np.argwhere(grid[..., 0] == _AGENT).tolist()
    else:
        agent_x = len(grid) // 2
        agent_y = grid.shape[1] - 1

    in_view = []
    for x, y in _objects_nearest_first(grid, agent_x, agent_y):
        if (x, y) != (agent_x, agent_y):
            in_view.append(f"{_object_name(grid[x, y])} {_offset_in_view(agent_y - y, x - agent_x)}")
    walls_ahead = np.flatnonzero(grid[agent_x, :agent_y, 0] == _WALL)
    if len(walls_ahead):
        in_view.append(f"wall {agent_y - walls_ahead[-1]} ahead")

    lines = [f"Mission: {observation['mission']}"]
    if not is_whole_map:
        agent_cell = grid[agent_x, agent_y]
        carried = _object_name(agent_cell) if agent_cell[0] in _OBJECTS else "nothing"
        lines.append(f"Carrying: {carried}")
    lines.append(f"In view: {'; '.join(in_view) or 'nothing'}")
    return "\n".join(lines)


def _objects_nearest_first(grid: np.ndarray, agent_x: int, agent_y: int) -> list[list[int]]:
    """Return the [x, y] of each object in a (width, height, 3) MiniGrid grid, by its distance from the agent."""
    places = np.argwhere(np.isin(grid[..., 0], list(_OBJECTS))).tolist()
    return sorted(places, key=lambda place: abs(place[0] - agent_x) + abs(place[1] - agent_y))


def _object_name(cell: np.ndarray) -> str:
    """Name what is in a MiniGrid cell, as in `red ball` or `locked yellow door`."""
    kind, colour, door_state = cell
    name = f"{_COLOURS[colour]} {_OBJECTS[kind]}"
    if _OBJECTS[kind] == "door":
        return f"{_DOOR_STATES[door_state]} {name}"
    return name


def _offset_on_map(down: int, right: int) -> str:
    """Put an offset into words such as `2 up and 1 right`."""
    return _offset_in_words(down, "down" if down > 0 else "up", right)


def _offset_in_view(ahead: int, right: int) -> str:
    """Put an offset into words such as `2 ahead and 1 right`."""
    return _offset_in_words(ahead, "ahead" if ahead > 0 else "behind", right)


def _offset_in_words(vertical: int, vertical_word: str, right: int) -> str:
    parts = []
    if vertical:
        parts.append(f"{abs(vertical)} {vertical_word}")
    if right:
        parts.append(f"{abs(right)} {'right' if right > 0 else 'left'}")
    return " and ".join(parts) or "here"


def describe_numbers(observation: Any, name: str = "Observation") -> str:
    """List an observation's numbers, with a line for each part of it, for a game that has no words of its own."""
    if isinstance(observation, Mapping | tuple):
        parts = observation.items() if isinstance(observation, Mapping) else enumerate(observation)
        return "\n".join(describe_numbers(part, f"{name} {key}") for key, part in parts)

    values = [f"{value:.3g}" if isinstance(value, float) else str(value) for value in np.ravel(observation).tolist()]
    return f"{name}: {', '.join(values)}"


def describe_craftax(scene: Scene) -> Description:
    """Describe a Craftax scene: the heading, the first kinds of item held, and the nearest kinds of thing."""
    things = [
        thing for thing in (*scene.creatures, *scene.items, *scene.blocks) if thing["name"] not in _CRAFTAX_GROUND
    ]
    things.sort(key=lambda thing: abs(thing["row"]) + abs(thing["col"]))
    nearest_places: dict[str, str] = {}
    for thing in things:
        nearest_places.setdefault(with_spaces(thing["name"]), _offset_on_map(thing["row"], thing["col"]))

    status = scene.status
    inventory = scene.inventory
    held = [f"{count} {with_spaces(name)}" for name, count in inventory.items() if count]
    sentences = [f"The player faces {status['direction']}, with {', '.join(held[:_MOST_THINGS]) or 'nothing'}."]
    for name, place in list(nearest_places.items())[:_MOST_THINGS]:
        sentences.append(f"{name.capitalize()} is {place}.")

    facts = {name: float(status[name]) for name in ("health", "food", "drink", "light_level")}
    facts["wood"] = inventory["wood"]
    facts["sees_tree"] = "tree" in nearest_places
    return Description(" ".join(sentences), facts, details=scene.brief)


def describe_atari(name: str, ram: Sequence[int]) -> Description:
    """Describe one of the games in `ATARI_RAM` from the console's 128 bytes of RAM."""
    values = {variable: ram[address] for variable, address in ATARI_RAM[name].items()}
    if name == "Seaquest-v5":
        text = _describe_seaquest(values)
    elif name == "Pong-v5":
        paddle = _band(values["player_y"], 38, 204, _SCREEN_ROWS)
        text = f"The player's paddle is at the {paddle}. {_describe_ball(values, (44, 208), (50, 206))}"
    else:
        paddle = _band(values["player_x"], 55, 192, _SCREEN_COLUMNS)
        text = f"The paddle is at the {paddle}. {_describe_ball(values, (22, 208), (57, 200))}"
    return Description(text, {variable: float(value) for variable, value in values.items()})


def _describe_seaquest(values: Mapping[str, int]) -> str:
    row = _band(values["player_y"], 13, 109, _SCREEN_ROWS)
    column = _band(values["player_x"], 21, 135, _SCREEN_COLUMNS)
    oxygen = _band(values["oxygen"], 0, 65, ("little", "some", "plenty of"))
    return f"The submarine is at the {row}, {column}, with {oxygen} oxygen and {values['divers']} divers."


def _describe_ball(values: Mapping[str, int], y_range: tuple[int, int], x_range: tuple[int, int]) -> str:
    if values["ball_y"] == 0:
        return "The ball is out of play."
    row = _band(values["ball_y"], *y_range, _SCREEN_ROWS)
    column = _band(values["ball_x"], *x_range, _SCREEN_COLUMNS)
    return f"The ball is at the {row}, {column}."


def _band(value: int, low: int, high: int, names: Sequence[str]) -> str:
    """Split the range from `low` to `high` into a band for each name, and name the band nearest to `value`."""
    band = (value - low) * len(names) // (high - low)
    return names[min(max(band, 0), len(names) - 1)]
