"""A scan is a first pass over an NPZ file, so that a fault in any file is found before anything is imported.

It also works out how many environments the file interleaves. The file doesn't say, and a wrong number would scramble
every episode.
"""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ValidationError

from ops.data.imports.archive import BadFile
from ops.data.imports.rollouts import NpzRollout, read_rollout
from ops.data.imports.settings import TEXT_KEYS, ContentHashes, OtherGame
from ops.randomness import evenly_spaced
from resources.errors import BadInput
from resources.files import sha256_of_file, sha256_of_json
from resources.store.observations import PackedObservations

_CHECKS_VERSION = 3  # raised with each new check, so that no file passes on an old scan

# These are for guessing the number of environments in a Craftax file that has no `next_obs`.
_MOVE_ACTIONS = (1, 2, 3, 4)  # the same in every Craftax game
_MIN_PAIRS = 8  # of rows to compare, for a distance to count
_MAX_PAIRS = 128
_UNRELATED_RATIO = 3  # rows of two worlds differ at least this many times as much as two steps of one


class Scan(BaseModel):
    """A scan holds all that is needed of a file to plan its import without reading it again."""

    sha256: str
    environment: str
    contents: ContentHashes
    num_envs: int
    last_ends: list[int]  # for each environment, how many of its steps run up to its last `done`
    seen_next: str | None  # a hash of the observations of the step after the last, if the file tells
    label_width: int | None
    texts: tuple[str, ...]
    left_out: tuple[str, ...]
    other_game: OtherGame | None = None

    @property
    def rows(self) -> int:
        """The file has this many steps, over all its environments."""
        return self.contents.rows

    @property
    def first_seen(self) -> str:
        """The hash of the first step's observations equals the `seen_next` of a file that this one continues."""
        return self.contents.first_seen


class Scanner:
    """A scanner keeps its scans in a cache file, so that a repeated import doesn't read unchanged files again."""

    def __init__(self, cache_file: Path, num_envs: int | None, with_labels: bool) -> None:
        """Load the cache. `num_envs` is what the user stated, if anything."""
        self._cache_file = cache_file
        self._num_envs = num_envs
        self._with_labels = with_labels

        self._cached_json: dict[str, str] = {}
        if cache_file.exists():
            for line in cache_file.read_text(errors="replace").splitlines():
                key, _, scan_json = line.partition("\t")
                self._cached_json[key] = scan_json

    def scan(self, path: Path) -> Scan:
        """Check a file and return its scan, or raise `BadInput`."""
        try:
            key = self._cache_key(path)
            with suppress(KeyError, ValidationError):  # it is not in the cache, or its line there is damaged
                return Scan.model_validate_json(self._cached_json[key])
            digest = sha256_of_file(path)
        except OSError as error:
            raise BadFile(path, f"it can't be read ({error.strerror})") from error

        scan = self._read_and_check(path, digest)
        with self._cache_file.open("a") as cache:
            cache.write(f"\n{key}\t{scan.model_dump_json()}")
        return scan

    def _cache_key(self, path: Path) -> str:
        stat = path.stat()
        return sha256_of_json(
            [str(path), stat.st_size, stat.st_ctime_ns, _CHECKS_VERSION, self._num_envs, self._with_labels]
        )

    def _read_and_check(self, path: Path, digest: str) -> Scan:
        rollout = read_rollout(path, self._with_labels)
        obs_hashes = _row_hashes(rollout.observations)
        next_obs_hashes = _row_hashes(rollout.next_observations) if rollout.next_observations else None

        candidates = _possible_num_envs(rollout, obs_hashes, next_obs_hashes)
        if self._num_envs is None:
            num_envs = _only_candidate(path, rollout, candidates)
        else:
            num_envs = self._num_envs
            _require_num_envs_fits(path, rollout, candidates, num_envs)

        if rollout.has_reset_steps(num_envs):
            problem = "the step after each ending only resets the game, as in Gymnasium's vector environments"
            raise BadFile(path, f"{problem}. Record with AutoresetMode.SAME_STEP, or with Minari")

        done = rollout.columns["done"].reshape(-1, num_envs)  # (steps, num_envs)
        steps_so_far = np.arange(1, len(done) + 1)[:, None]
        last_ends = np.where(done, steps_so_far, 0).max(axis=0)

        # In another game, the `next_obs` of an ending may be that episode's last, and so not what the next file has.
        may_end_on_last_observation = rollout.other_game is not None and done[-1].any()
        seen_next = None
        if next_obs_hashes and not may_end_on_last_observation:
            seen_next = sha256_of_json(next_obs_hashes[-num_envs:])

        labels = rollout.columns.get("hidden_state")
        return Scan(
            sha256=digest,
            environment=rollout.environment,
            contents=_hash_first_rows(rollout, obs_hashes, num_envs),
            num_envs=num_envs,
            last_ends=last_ends.tolist(),
            seen_next=seen_next,
            label_width=None if labels is None else labels.shape[1],
            texts=tuple(key for key in TEXT_KEYS if key in rollout.columns),
            left_out=rollout.left_out,
            other_game=rollout.other_game,
        )


def hash_beginnings(
    path: Path, row_counts: Iterable[int], num_envs: int, with_labels: bool
) -> dict[int, ContentHashes]:
    """Return the hashes that a file would have if it ended after each of these numbers of rows."""
    rollout = read_rollout(path, with_labels)
    obs_hashes = _row_hashes(rollout.observations)
    return {rows: _hash_first_rows(rollout, obs_hashes[:rows], num_envs) for rows in row_counts}


def _hash_first_rows(rollout: NpzRollout, obs_hashes: list[str], num_envs: int) -> ContentHashes:
    """Hash as many of the rollout's first rows as there are `obs_hashes`."""
    rows = len(obs_hashes)
    columns = {key: column[:rows] for key, column in rollout.columns.items()}

    steps_hash = hashlib.sha256("".join(obs_hashes).encode())
    for key in ("action", "reward", "done", "is_truncated", "log_prob"):
        steps_hash.update(columns[key].tobytes())

    texts = {key: columns[key].tolist() for key in TEXT_KEYS if key in columns}
    labels_hash = hashlib.sha256(sha256_of_json(texts).encode())
    if "hidden_state" in columns:
        labels_hash.update(np.ascontiguousarray(columns["hidden_state"]).data)

    return ContentHashes(
        rows=rows,
        first_seen=sha256_of_json(obs_hashes[:num_envs]),
        steps=steps_hash.hexdigest(),
        labels=labels_hash.hexdigest(),
    )


def _row_hashes(observations: PackedObservations) -> list[str]:
    """Hash each observation in float16, since a file may hold `obs` and `next_obs` in different precisions."""
    with np.errstate(over="ignore"):
        return [
            hashlib.sha1(bits.tobytes() + values.astype(np.float16).tobytes()).hexdigest()
            for bits, values in zip(observations.bits, observations.values, strict=True)
        ]


def _possible_num_envs(rollout: NpzRollout, obs_hashes: list[str], next_obs_hashes: list[str] | None) -> list[int]:
    """Return the numbers of environments that the observations fit. There are none if they don't tell."""
    rows = len(rollout)
    if rows == 1:
        return [1]
    if not next_obs_hashes:
        return [] if rollout.other_game else _guess_num_envs_by_likeness(rollout)

    # With n environments, a row's `next_obs` is the `obs` of the row n further on.
    candidates = [count for count in _proper_divisors(rows) if next_obs_hashes[:-count] == obs_hashes[count:]]
    if candidates or not rollout.other_game:
        return candidates

    # Another game's `next_obs` may be an episode's own last observation, so try again without the endings.
    ongoing_rows = np.flatnonzero(~rollout.columns["done"])
    for count in _proper_divisors(rows):
        comparable_rows = ongoing_rows[ongoing_rows < rows - count]
        if all(next_obs_hashes[row] == obs_hashes[row + count] for row in comparable_rows):
            candidates.append(count)
    return candidates


def _only_candidate(path: Path, rollout: NpzRollout, candidates: list[int]) -> int:
    """Return the one number of environments that fits, or else ask the user for `--num-envs`."""
    if len(candidates) == 1:
        return candidates[0]

    if rollout.next_observations is None:
        cause = "it has no next_obs"
    elif candidates:
        cause = f"next_obs fits {' and '.join(map(str, candidates))} alike"
    else:
        raise BadFile(path, "next_obs follows obs for no number of environments. If it is one step, give --num-envs")
    raise BadInput(
        f"{path} doesn't tell how many environments it interleaves: {cause}. Give the run's with --num-envs.",
        file=path,
        field="num-envs",
    )


def _require_num_envs_fits(path: Path, rollout: NpzRollout, candidates: list[int], num_envs: int) -> None:
    """Refuse a `--num-envs` that the file contradicts."""
    rows = len(rollout)
    if rows % num_envs:
        raise BadFile(path, f"its {rows} rows don't divide by --num-envs {num_envs}", field="num-envs")

    has_next_obs = rollout.next_observations is not None
    evidence = "next_obs" if has_next_obs else "obs"
    problem = f"{evidence} contradicts --num-envs {num_envs}"
    if candidates and num_envs not in candidates:
        raise BadFile(path, f"{problem}, and fits {candidates[0]}", field="num-envs")
    # If `next_obs` follows `obs` nowhere, the file can only be a single step of each environment.
    if not candidates and has_next_obs and num_envs != rows:
        raise BadFile(path, problem, field="num-envs")


def _guess_num_envs_by_likeness(rollout: NpzRollout) -> list[int]:
    """Return the number of environments in a Craftax file as a list of one, or of none if it is unclear.

    A view hardly changes in a step without a move, so the number is the distance at which rows are most alike.
    """
    is_ongoing = ~rollout.columns["done"]
    is_still = is_ongoing & ~np.isin(rollout.columns["action"], _MOVE_ACTIONS)
    if is_still.sum() < 2 * _MIN_PAIRS:
        is_still = is_ongoing

    observations = rollout.observations
    if not observations.bits.size:  # frames, where the dusk and the night's noise shift every pixel a little
        observations = observations._replace(values=(observations.values * 4).astype(np.uint8))

    change_by_distance = {}
    for distance in _proper_divisors(len(rollout)):
        change = _mean_change(observations, is_still, distance)
        if not np.isnan(change):
            change_by_distance[distance] = change
    if not change_by_distance:
        return []

    # For an idle agent, two steps change as little as one. So take the best distance's least divisor that is close.
    best_distance = min(change_by_distance, key=lambda distance: change_by_distance[distance])
    close_enough = 1.5 * change_by_distance[best_distance]
    num_envs = min(
        distance
        for distance, change in change_by_distance.items()
        if best_distance % distance == 0 and change <= close_enough
    )

    unrelated_distance = num_envs + 1 if num_envs > 1 else len(rollout) // 2
    unrelated_change = _mean_change(observations, is_still, unrelated_distance)
    return [num_envs] if unrelated_change > _UNRELATED_RATIO * change_by_distance[num_envs] else []


def _mean_change(observations: PackedObservations, is_still: np.ndarray, distance: int) -> float:
    """Return 1 plus the mean number of values that differ between a still row and the row `distance` further on.

    It is NaN if there are too few such pairs. The 1 keeps the ratio of two changes meaningful where one is zero.
    """
    rows = np.flatnonzero(is_still[:-distance])
    if len(rows) < _MIN_PAIRS:
        return np.nan
    rows = rows[evenly_spaced(len(rows), _MAX_PAIRS)]

    bits, values = observations
    changed_bits = np.bitwise_count(bits[rows] ^ bits[rows + distance]).sum(axis=1)
    changed_values = (values[rows] != values[rows + distance]).sum(axis=1)
    return 1 + float((changed_bits + changed_values).mean())


def _proper_divisors(rows: int) -> list[int]:
    """Return the divisors of `rows` without `rows` itself, for which there is nothing to compare."""
    return [count for count in range(1, rows // 2 + 1) if rows % count == 0]
