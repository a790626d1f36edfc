"""How many environments a file interleaves. It doesn't say, and a wrong number scrambles every episode."""

from pathlib import Path

import numpy as np

from ops.data.imports.archive import BadFile
from ops.data.imports.rollouts import Rollout
from ops.randomness import evenly_spaced
from resources.errors import BadInput

MOVES = (1, 2, 3, 4)  # the same actions in every Craftax game
MIN_PAIRS, MAX_PAIRS = 8, 128
UNRELATED = 3  # rows of two worlds differ at least this many times as much as two steps of one


def num_envs_of(path: Path, rollout: Rollout, seen: list[str], following: list[str] | None, given: int | None) -> int:
    """`seen` and `following` are hashes of each row's `obs` and `next_obs`."""
    rows = len(seen)
    if rows == 1:
        fitting = [1]
    elif following:
        fitting = [count for count in _divisors(rows) if following[:-count] == seen[count:]]
        if not fitting and rollout.other_game:  # its next_obs may be an episode's own last one
            goes_on = np.flatnonzero(~rollout.columns["done"])
            fitting = [
                n
                for n in _divisors(rows)
                if all(following[row] == seen[row + n] for row in goes_on[goes_on < rows - n])
            ]
    else:
        fitting = [] if rollout.other_game else _by_likeness(rollout)
    if given is None:
        if len(fitting) == 1:
            return fitting[0]
        if following and not fitting:
            raise BadFile(
                path, "next_obs follows obs for no number of environments. If it is one step, give --num-envs"
            )
        cause = f"next_obs fits {' and '.join(map(str, fitting))} alike" if following else "it has no next_obs"
        raise BadInput(
            f"{path} doesn't tell how many environments it interleaves: {cause}. Give the run's with --num-envs.",
            file=path,
            field="num-envs",
        )
    if rows % given:
        problem = f"its {rows} rows don't divide by --num-envs {given}"
    elif (following or fitting) and given not in (fitting or [rows]):
        witness = "next_obs" if following else "obs"
        problem = f"{witness} contradicts --num-envs {given}" + (f", and fits {fitting[0]}" if fitting else "")
    else:
        return given
    raise BadFile(path, problem, field="num-envs")


def _divisors(rows: int) -> list[int]:
    """Without `rows` itself, for which there is nothing to compare."""
    return [count for count in range(1, rows // 2 + 1) if rows % count == 0]


def _by_likeness(rollout: Rollout) -> list[int]:
    """A view hardly changes in a step without a move, so the number is the distance at which rows are most alike."""
    bits, values = rollout.observations
    is_still = ~rollout.columns["done"] & ~np.isin(rollout.columns["action"], MOVES)
    if is_still.sum() < 2 * MIN_PAIRS:
        is_still = ~rollout.columns["done"]
    if not bits.size:  # frames, where the dusk and the night's noise shift every pixel a little
        values = (values * 4).astype(np.uint8)

    def change(distance: int) -> float:
        if len(rows := np.flatnonzero(is_still[:-distance])) < MIN_PAIRS:
            return np.nan
        rows = rows[evenly_spaced(len(rows), MAX_PAIRS)]
        flipped = np.bitwise_count(bits[rows] ^ bits[rows + distance]).sum(axis=1)
        return 1 + float((flipped + (values[rows] != values[rows + distance]).sum(axis=1)).mean())

    changes = {count: own for count in _divisors(len(rollout)) if not np.isnan(own := change(count))}
    if not changes:
        return []
    best = min(changes, key=changes.__getitem__)
    # For an idle agent, two steps change as little as one.
    count = min(own for own in changes if best % own == 0 and changes[own] <= 1.5 * changes[best])
    return [count] if change(count + 1 if count > 1 else len(rollout) // 2) > UNRELATED * changes[count] else []
