"""A first pass over every file, which finds what is wrong with any before anything is imported."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ValidationError

from ops.data.imports.archive import BadFile
from ops.data.imports.rollouts import Rollout, read_rollout
from ops.data.imports.settings import TEXT_KEYS, Contents, OtherGame
from ops.randomness import evenly_spaced
from resources.errors import BadInput
from resources.files import sha256_of_file, sha256_of_json
from resources.store.observations import Packed

# How many environments a file interleaves. It doesn't say, and a wrong number scrambles every episode.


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


CHECKS_VERSION = 3  # raised with each new check, so that no file passes on an old finding


class Scan(BaseModel):
    sha256: str
    environment: str
    contents: Contents
    num_envs: int
    last_ends: list[int]  # for each environment, how many of its steps run up to its last `done`
    seen_next: str | None  # a hash of the observations of the step after the last, if the file tells
    label_width: int | None
    texts: tuple[str, ...]
    left_out: tuple[str, ...]
    other_game: OtherGame | None = None

    @property
    def rows(self) -> int:
        return self.contents.rows

    @property
    def first_seen(self) -> str:
        return self.contents.first_seen


class Scanner:
    """Remembers its findings in a log, so that a repeated import doesn't read unchanged files again."""

    def __init__(self, log: Path, num_envs: int | None, with_labels: bool) -> None:
        self._log, self._num_envs, self._with_labels = log, num_envs, with_labels
        lines = log.read_text(errors="replace").splitlines() if log.exists() else []
        self._known = dict(line.partition("\t")[::2] for line in lines)

    def scan(self, path: Path) -> Scan:
        try:
            about = path.stat()
            asked = [CHECKS_VERSION, self._num_envs, self._with_labels]
            key = sha256_of_json([str(path), about.st_size, about.st_ctime_ns, *asked])
            with suppress(KeyError, ValidationError):
                return Scan.model_validate_json(self._known[key])
            digest = sha256_of_file(path)
        except OSError as error:
            raise BadFile(path, f"it can't be read ({error.strerror})") from error
        scan = self._scan(path, digest)
        with self._log.open("a") as log:
            log.write(f"\n{key}\t{scan.model_dump_json()}")
        return scan

    def _scan(self, path: Path, digest: str) -> Scan:
        rollout = read_rollout(path, self._with_labels)
        seen = _row_hashes(rollout.observations)
        following = rollout.following and _row_hashes(rollout.following)
        count = num_envs_of(path, rollout, seen, following, self._num_envs)
        if rollout.has_reset_steps(count):
            problem = "the step after each ending only resets the game, as in Gymnasium's vector environments"
            raise BadFile(path, f"{problem}. Record with AutoresetMode.SAME_STEP, or with Minari")
        done = rollout.columns["done"].reshape(-1, count)
        is_comparable = not (rollout.other_game and done[-1].any())  # or next_obs may be a last observation
        labels = rollout.columns.get("hidden_state")
        return Scan(
            sha256=digest,
            environment=rollout.environment,
            contents=_contents(rollout, seen, count),
            num_envs=count,
            last_ends=(done * np.arange(1, len(done) + 1)[:, None]).max(axis=0).tolist(),
            seen_next=sha256_of_json(following[-count:]) if following and is_comparable else None,
            label_width=None if labels is None else labels.shape[1],
            texts=tuple(key for key in TEXT_KEYS if key in rollout.columns),
            left_out=rollout.left_out,
            other_game=rollout.other_game,
        )


def contents_of_first(row_counts: Iterable[int], path: Path, num_envs: int, with_labels: bool) -> dict[int, Contents]:
    """Give the contents that a file would have if it ended after each of these numbers of rows."""
    rollout = read_rollout(path, with_labels)
    seen = _row_hashes(rollout.observations)
    return {rows: _contents(rollout, seen[:rows], num_envs) for rows in row_counts}


def _contents(rollout: Rollout, seen: list[str], num_envs: int) -> Contents:
    """Hash as many of the first rows as `seen` has the observations' hashes of."""
    columns = {key: column[: len(seen)] for key, column in rollout.columns.items()}
    steps = hashlib.sha256("".join(seen).encode())
    for key in ("action", "reward", "done", "is_late", "log_prob"):
        steps.update(columns[key].tobytes())
    labels = hashlib.sha256(
        sha256_of_json({key: columns[key].tolist() for key in TEXT_KEYS if key in columns}).encode()
    )
    if "hidden_state" in columns:
        labels.update(np.ascontiguousarray(columns["hidden_state"]).data)
    first_seen = sha256_of_json(seen[:num_envs])
    return Contents(rows=len(seen), first_seen=first_seen, steps=steps.hexdigest(), labels=labels.hexdigest())


def _row_hashes(observations: Packed) -> list[str]:
    """In float16, since a file may hold `obs` and `next_obs` in different precisions."""
    with np.errstate(over="ignore"):
        return [
            hashlib.sha1(bits.tobytes() + values.astype(np.float16).tobytes()).hexdigest()
            for bits, values in zip(*observations, strict=True)
        ]
