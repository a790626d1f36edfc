"""A selection chooses part of an experiment with `--assets` and `--partitions`, whose ranges are also printed here.

A partition's key is a number, such as the dataset's shard `3`, or an agent's name and a training seed, such as
`real/0`. That name is the *player*. A *node* is one partition of one asset. `GRAPH` has every asset's declaration, with
each after its inputs.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from assets.registry import GRAPH, partitions_read
from assets.settings import Experiment
from assets.spec import Partition
from ops.settings import closest_match
from resources.errors import BadInput

_RANGE = re.compile(r"(?P<player>[\w./-]+/)?(?P<first>[0-9]{1,9})(-(?P<last>[0-9]{1,9}))?")


@dataclass(frozen=True)
class Selection:
    """A `Selection` names some assets and some partitions, and stands for those with all that they need."""

    assets: Sequence[str] = ()  # empty stands for all of them
    partitions: str | None = None  # as in `0-9,12`, `real/0-2` or `real`; None stands for all of them

    def nodes(self, experiment: Experiment) -> set[tuple[str, Partition]]:
        """Return the asset and partition of each chosen node, and of all its inputs, direct or not."""
        partitions_by_asset = self._chosen_partitions(experiment)
        for kind in reversed(GRAPH.values()):
            for edge in kind.inputs:
                needed = set(partitions_by_asset.get(edge.asset, ()))
                readers = partitions_by_asset.get(kind.name, ())
                for upstreams in partitions_read(edge, experiment, readers).values():
                    needed.update(upstreams)
                partitions_by_asset[edge.asset] = list(needed)

        return {(asset, partition) for asset, partitions in partitions_by_asset.items() for partition in partitions}

    def _chosen_assets(self, experiment: Experiment) -> Sequence[str]:
        used = used_assets(experiment)
        for asset in self.assets:
            if asset not in used:
                raise BadInput(
                    f"--assets: {experiment.name} has no asset {asset}. Did you mean {closest_match(asset, used)}?",
                    field="assets",
                )
        return self.assets or used

    def _chosen_partitions(self, experiment: Experiment) -> dict[str, Sequence[Partition]]:
        """Return the chosen partitions of each chosen asset, without their inputs."""
        available = {asset: GRAPH[asset].partitions(experiment) for asset in self._chosen_assets(experiment)}
        if self.partitions is None:
            return available

        known = list(dict.fromkeys(key for keys in available.values() for key in keys if key))
        wanted = {key for term in self.partitions.split(",") for key in _expand(term.strip(), known)}

        chosen: dict[str, Sequence[Partition]] = {}
        for asset, keys in available.items():
            chosen[asset] = [key for key in keys if key in wanted]
            if asset in self.assets and not chosen[asset]:
                raise BadInput(f"--partitions names none of {asset}. Backfill that apart.", field="partitions")
        return chosen


def used_assets(experiment: Experiment) -> list[str]:
    """Return the assets that the experiment has, in the graph's order, whether or not anything reads them."""
    return [asset for asset, kind in GRAPH.items() if kind.is_used(experiment)]


def _expand(term: str, known: Sequence[str]) -> list[str]:
    """Return the `known` partitions that one term stands for, such as `3`, `0-9`, `real/0-2` or `real`."""
    of_player = [key for key in known if key.startswith(f"{term}/")]
    if of_player:
        return of_player

    match = _RANGE.fullmatch(term)
    if match:
        prefix = match["player"] or ""
        first = int(match["first"])
        last = int(match["last"] or match["first"])
        if first <= last and f"{prefix}{first}" in known and f"{prefix}{last}" in known:
            return [f"{prefix}{number}" for number in range(first, last + 1)]

    choices = f"they run from {known[0]} to {known[-1]}" if known else "there are none"
    raise BadInput(
        f"--partitions: {term!r} is not among the chosen assets' partitions; {choices}. "
        "Write them as in 0-9,12 or real/0-2 or real.",
        field="partitions",
    )


def partition_ranges(partitions: list[str]) -> str:
    """Write partitions briefly: `0 1 2 5` becomes `0-2,5`, and `real/0 real/1` becomes `real/0-1`."""
    numbers_by_prefix: dict[str, list[int]] = {}
    for partition in partitions:
        player, slash, number = partition.rpartition("/")
        numbers_by_prefix.setdefault(player + slash, []).append(int(number))
    return " ".join(prefix + _as_ranges(numbers) for prefix, numbers in numbers_by_prefix.items())


def _as_ranges(numbers: list[int]) -> str:
    runs: list[list[int]] = []  # of consecutive numbers
    for number in numbers:
        if runs and number == runs[-1][-1] + 1:
            runs[-1].append(number)
        else:
            runs.append([number])
    return ",".join(f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs)
