"""From Minari datasets to the recipes of shards, for the episodes that an import doesn't have yet."""

import logging
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from ops.data.imports.archive import BadFile
from ops.data.imports.from_minari import CheckedEpisode, MinariSource
from ops.data.imports.repeats import changed_since_import, episode_digest, find_run, how_to_start_again
from ops.data.imports.settings import ImportedShard, MinariRecipe
from resources.store.trajectories import Episode

log = logging.getLogger(__name__)


class MinariPlanner:
    """Plans what to add to one import."""

    def __init__(
        self,
        name: str,
        shards: Sequence[ImportedShard],
        episodes_of: Callable[[ImportedShard], Iterable[Episode]],
        replays: bool,
    ) -> None:
        """`shards` are those that the import has, and `episodes_of` reads one from the store."""
        self._name, self._shards, self._episodes_of, self._replays = name, shards, episodes_of, replays

    def plan(self, folders: Mapping[str, str], shard_steps: int) -> list[MinariRecipe]:
        """Give the new shards' recipes. `folders` has each dataset's path, by its digest."""
        datasets = {digest: MinariSource(Path(folder), self._replays) for digest, folder in folders.items()}
        first = self._shards[0].recipe if self._shards else next(iter(datasets.values()))
        checked: dict[str, list[CheckedEpisode]] = {}
        for digest, dataset in datasets.items():
            shards_of_it = [shard for shard in self._shards if digest in shard.locations]
            for shard in shards_of_it:
                self._require_same_replay(dataset, shard)
            if shards_of_it:
                continue
            if (dataset.environment, dataset.codec) != (first.environment, first.codec):
                problem = f"it is of another game than {self._name}'s first files. Choose another --name"
                raise BadFile(dataset.folder, problem)
            checked[digest] = dataset.check()

        planned_runs: list[list[bytes]] = []
        recipes: dict[str, list[MinariRecipe]] = {}
        # The parts of a combined dataset come before it, since they are smaller.
        for digest in sorted(checked, key=lambda digest: len(checked[digest])):
            episodes = checked[digest]
            new_numbers = self._new_episodes(datasets[digest], episodes, planned_runs)
            spans = list(_spans(new_numbers, episodes, shard_steps))
            recipes[digest] = [datasets[digest].recipe_for(span, episodes, digest) for span in spans]
            planned_runs += [[episodes[number].digest for number in span] for span in spans]
        return [recipe for digest in checked for recipe in recipes[digest]]

    def _new_episodes(
        self, dataset: MinariSource, episodes: Sequence[CheckedEpisode], planned_runs: Sequence[Sequence[bytes]]
    ) -> list[int]:
        """Give the numbers of the episodes that are in no stored or planned shard."""
        unclaimed: list[bytes | None] = [episode.digest for episode in episodes]

        def claim(run: Iterable[bytes]) -> bool:
            found = find_run(run, unclaimed)
            for number in found or ():
                unclaimed[number] = None
            return found is not None

        for shard in self._shards:
            if isinstance(shard.recipe, MinariRecipe) and claim(map(episode_digest, self._episodes_of(shard))):
                self._require_same_replay(dataset, shard)
            elif str(dataset.folder) in shard.locations.values():
                raise changed_since_import(dataset.folder, self._name)
        for run in planned_runs:
            claim(run)
        if None in unclaimed:
            log.warning("Left out %s episodes of %s: %s has them.", unclaimed.count(None), dataset.folder, self._name)
        return [number for number, digest in enumerate(unclaimed) if digest is not None]

    def _require_same_replay(self, dataset: MinariSource, shard: ImportedShard) -> None:
        """Refuse to pass over episodes that the import treats otherwise than is now asked for."""
        is_replayed = isinstance(shard.recipe, MinariRecipe) and shard.recipe.has_starts
        if is_replayed and not self._replays:
            problem = f"{self._name} has its episodes already, and replays them. For --no-replay"
        elif dataset.needs_replay and not is_replayed:
            problem = f"{self._name} has its frames as lossy JPEG. Give --no-replay to keep them so. For exact ones"
        else:
            return
        raise BadFile(dataset.folder, f"{problem}, {how_to_start_again(self._name)}")


def _spans(numbers: Sequence[int], episodes: Sequence[CheckedEpisode], shard_steps: int) -> Iterator[range]:
    """Split episodes into runs of consecutive ones, with about `shard_steps` steps in each."""
    first = steps = 0
    for place, number in enumerate(numbers):
        steps_before = steps
        steps += episodes[number].steps
        is_full = steps // shard_steps > steps_before // shard_steps
        if is_full or place + 1 == len(numbers) or numbers[place + 1] != number + 1:
            yield range(numbers[first], number + 1)
            first = place + 1
