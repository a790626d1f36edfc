"""Craftax's encoder, against a plain search of one scene at a time."""

import hashlib

import jax
import numpy as np
import pytest

from ops.envs.craftax.constants import enum_names, game_constants
from ops.envs.craftax.layout import PROJECTILES, layout_of
from ops.envs.settings import CLASSIC, CRAFTAX_GAMES, FULL, EnvSettings
from ops.policies.encoders import load_encoder

GAMES = [CLASSIC, FULL]
WAYS = {"left": (0, -1), "right": (0, 1), "up": (-1, 0), "down": (1, 0)}
QUARTER_TURNS = {"up": 0, "right": 1, "down": 2, "left": 3}  # anticlockwise, until the player faces up
OPEN = {"grass", "path", "sand", "fire_grass", "ice_grass", "gravel"}
ANIMALS = {"cow", "bat", "snail"}


def encoder_of(game):
    return load_encoder("craftax", EnvSettings(name=game), layout_of(game).size, {}, "ppo.encoder")


def random_scene(game, generator):
    """A grid with each tile's set of names, the way that the player faces, and the game's own numbers."""
    layout = layout_of(game)
    creatures = [name for name in layout.creatures if not name.startswith("unused")]
    grid = np.empty((layout.rows, layout.cols), object)
    for place in np.ndindex(grid.shape):
        grid[place] = {str(generator.choice(["grass", "grass", "stone", generator.choice(layout.blocks)]))}
        if generator.random() < 0.15:
            grid[place].add(str(generator.choice([*creatures, *layout.items])))
    facing = str(generator.choice(list(WAYS)))
    numbers = {value.name: generator.integers(10) for value in layout.values}
    return grid, facing, numbers | {way: int(way == facing) for way in WAYS}


def observation_of(game, grid, _, numbers):
    layout = layout_of(game)
    bits = [name in names for names in grid.ravel() for name in layout.channels]
    values = [numbers[value.name] ** (1 / value.power) / value.scale for value in layout.values]
    return np.array([*bits, *values], np.float32)


def random_observations(game, count):
    generator = np.random.default_rng(0)
    scenes = [random_scene(game, generator) for _ in range(count)]
    return scenes, np.stack([observation_of(game, *scene) for scene in scenes])


def closeness_by_place(tiles, first_place):
    """Follow every path of up to nine tiles."""
    best = {first_place: 1.0}
    for _ in range(8):
        for (row, col), closeness in list(best.items()):
            names = tiles[row, col]
            factor = 0.8 if names & OPEN else 0.5 if names & {"stone", "tree", "coal"} else 0
            for place in [(row + down, col + across) for down, across in WAYS.values()]:
                if place in tiles and (row, col) != (0, 0):
                    best[place] = max(best.get(place, 0), closeness * factor)
    return best


def plain_features(game, grid, facing, numbers):
    layout = layout_of(game)
    left_out = ("invalid", "wood", "darkness", "none", "lit")
    names = [
        name for name in layout.channels if name not in left_out and "unused" not in name and "_player" not in name
    ]
    shots = set(PROJECTILES)
    monsters = set(names) & set(layout.creatures) - ANIMALS - shots

    grid = np.rot90(grid, QUARTER_TURNS[facing])
    rows, cols = grid.shape
    tiles = {(row - rows // 2, col - cols // 2): grid[row, col] for row, col in np.ndindex(rows, cols)}

    closeness = []
    for step in WAYS.values():
        by_place = closeness_by_place(tiles, step)
        closeness.append([max([0, *(by_place[at] for at in by_place if name in tiles[at])]) for name in names])
    best = np.max(closeness, axis=0)

    features = list(observation_of(game, grid, facing, numbers)[layout.map_size :])
    features += [numbers[value.name] >= least for value in layout.values if value.scale > 1 for least in (1, 2, 4, 7)]
    features += [name in tiles[0, 0] for name in names]
    features += [2 if name in tiles[-1, 0] else 0 for name in names]
    features += [name in tiles[step] for step in WAYS.values() for name in names]
    features += [any(name in tiles[row, col] for row in (-1, 0, 1) for col in (-1, 0, 1)) for name in names]
    for row, col in np.ndindex(5, 5):
        features += [len(tiles[row - 2, col - 2] & kind) for kind in (OPEN, monsters, shots, ANIMALS)]
    features += list((np.isclose(closeness, best) & (best > 0)).ravel())
    return [*features, *best, *(best > 0)]


@pytest.mark.parametrize("game", GAMES)
def test_the_layout_has_the_names_of_craftaxs_own_enums(game):
    layout, constants = layout_of(game), game_constants(game)
    assert ((layout.rows, layout.cols), layout.blocks) == (constants.OBS_DIM, enum_names(constants.BlockType))
    if game == FULL:
        assert (layout.items, PROJECTILES) == (enum_names(constants.ItemType), enum_names(constants.ProjectileType))


@pytest.mark.parametrize("game", GAMES)
def test_numpy_and_jax_both_give_the_features_of_a_plain_search_on_a_turned_map(game):
    scenes, observations = random_observations(game, 24)
    expected = [plain_features(game, *scene) for scene in scenes]
    encoder = encoder_of(game)
    np.testing.assert_allclose(encoder.features(observations), expected, atol=1e-6)
    np.testing.assert_allclose(jax.jit(encoder.features)(observations), expected, atol=1e-6)


@pytest.mark.parametrize("game", GAMES)
def test_the_networks_moves_are_left_right_ahead_and_back_and_its_other_actions_are_the_games(game):
    scenes, observations = random_observations(game, 12)
    names = enum_names(game_constants(game).Action)
    moves_by_facing = {
        "up": ("left", "right", "up", "down"),
        "down": ("right", "left", "down", "up"),
        "left": ("down", "up", "left", "right"),
        "right": ("up", "down", "right", "left"),
    }
    game_actions = np.tile(np.arange(CRAFTAX_GAMES[game].actions), (12, 1))
    in_own_order = encoder_of(game).in_own_order(game_actions, observations)
    assert {facing for _, facing, _ in scenes} == set(WAYS)
    for (_, facing, _), actions in zip(scenes, in_own_order, strict=True):
        assert tuple(names[action] for action in actions) == ("noop", *moves_by_facing[facing], *names[5:])
    assert np.array_equal(encoder_of(game).in_game_order(in_own_order, observations), game_actions)


def test_any_leading_axes_are_kept_and_columns_after_the_games_follow_the_features():
    _, observations = random_observations(CLASSIC, 6)
    encoder = encoder_of(CLASSIC)
    with_goal = np.hstack([observations, np.full((6, 2), 7, np.float32)])
    expected = np.hstack([encoder.features(observations), with_goal[:, -2:]])
    assert np.array_equal(encoder.features(with_goal.reshape(2, 3, -1)), expected.reshape(2, 3, -1))
    assert encoder.features(with_goal[:0]).shape == (0, expected.shape[1])


@pytest.mark.parametrize(("game", "count", "digest"), [(CLASSIC, 433, "ea69a06857f6"), (FULL, 1128, "89547fd0f1ac")])
def test_the_features_are_those_that_stored_policies_were_trained_on(game, count, digest):
    """A better encoder needs a new name, beside `craftax`."""
    layout = layout_of(game)
    # Made without a random generator, whose numbers a new NumPy may change.
    noise = np.frombuffer(hashlib.shake_128(b"observations").digest(32 * layout.size), np.uint8).reshape(32, -1)
    observations = np.where(np.arange(layout.size) < layout.map_size, noise < 10, noise / 256).astype(np.float32)
    features = encoder_of(game).features(observations)
    in_256ths = np.round(features.astype(float) * 256).astype("<i4")
    assert (features.shape[1], hashlib.sha256(in_256ths.tobytes()).hexdigest()[:12]) == (count, digest)
