"""A first pass over every file, which finds what is wrong with any before anything is imported."""

import hashlib
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
from pydantic import BaseModel, ValidationError

from ops.data.imports.archive import BadFile
from ops.data.imports.interleaving import num_envs_of
from ops.data.imports.rollouts import Rollout, read_rollout
from ops.data.imports.settings import TEXT_KEYS, Contents, OtherGame
from resources.files import sha256_of_file, sha256_of_json
from resources.store.observations import Packed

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
