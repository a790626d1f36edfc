"""Choosing part of an experiment: some assets, some partitions, and all that those need."""

import itertools
import re
from collections.abc import Sequence
from dataclasses import dataclass

from assets.registry import GRAPH, partitions_read
from assets.settings import Experiment
from assets.spec import Partition
from ops.settings import nearest
from resources.errors import BadInput

_RANGE = re.compile(r"(?P<player>[\w./-]+/)?(?P<first>[0-9]{1,9})(-(?P<last>[0-9]{1,9}))?")


@dataclass(frozen=True)
class Selection:
    assets: Sequence[str] = ()  # empty is all of them
    partitions: str | None = None  # as in `0-9,12`, `real/0-2` or `real`

    def nodes(self, experiment: Experiment) -> set[tuple[str, Partition]]:
        chosen = {asset: GRAPH[asset].partitions(experiment) for asset in self._assets(experiment)}
        if self.partitions is not None:
            known = list(dict.fromkeys(key for keys in chosen.values() for key in keys if key))
            wanted = {key for part in self.partitions.split(",") for key in _expand(part.strip(), known)}
            chosen = {asset: [key for key in keys if key in wanted] for asset, keys in chosen.items()}
            if empty := next((asset for asset in self.assets if not chosen[asset]), None):
                raise BadInput(f"--partitions names none of {empty}. Backfill that apart.", field="partitions")
        for kind in reversed(GRAPH.values()):
            for edge in kind.inputs:
                needed = set().union(*partitions_read(edge, experiment, chosen.get(kind.name, ())).values())
                chosen[edge.asset] = list({*chosen.get(edge.asset, ()), *needed})
        return {(asset, key) for asset, keys in chosen.items() for key in keys}

    def _assets(self, experiment: Experiment) -> Sequence[str]:
        used = used_assets(experiment)
        for asset in self.assets:
            if asset not in used:
                raise BadInput(
                    f"--assets: {experiment.name} has no asset {asset}. Did you mean {nearest(asset, used)}?",
                    field="assets",
                )
        return self.assets or used


def used_assets(experiment: Experiment) -> list[str]:
    return [asset for asset, kind in GRAPH.items() if kind.is_used(experiment)]


def _expand(part: str, known: Sequence[str]) -> list[str]:
    if by_player := [key for key in known if key.startswith(f"{part}/")]:
        return by_player
    if span := _RANGE.fullmatch(part):
        player = span["player"] or ""
        first = int(span["first"])
        last = int(span["last"] or span["first"])
        if first <= last and {f"{player}{first}", f"{player}{last}"} <= set(known):
            return [f"{player}{number}" for number in range(first, last + 1)]
    there = f"they run from {known[0]} to {known[-1]}" if known else "there are none"
    raise BadInput(
        f"--partitions: {part!r} is not among the chosen assets' partitions; {there}. "
        "Write them as in 0-9,12 or real/0-2 or real.",
        field="partitions",
    )


def partition_ranges(partitions: list[str]) -> str:
    """`0 1 2 5` becomes `0-2,5`, and `real/0 real/1` becomes `real/0-1`."""
    by_arm: dict[str, list[int]] = {}
    for partition in partitions:
        arm, slash, last = partition.rpartition("/")
        by_arm.setdefault(arm + slash, []).append(int(last))
    return " ".join(arm + _ranges(numbers) for arm, numbers in by_arm.items())


def _ranges(numbers: list[int]) -> str:
    runs = [[n for _, n in run] for _, run in itertools.groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
