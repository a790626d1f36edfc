"""`craftline import` adds NPZ files, Minari datasets, recorded games and checkpoints to a home, under a name.

Every file is checked before anything is published, and only what the name doesn't have yet is added. The name's
catalogue is written last, so that no experiment trains on half an import.

The *home* is the folder that holds the store of built artifacts, with Dagster's and MLflow's records. An *import* is
all the data under one name. It is split into *shards*, which its *catalogue* lists. A shard's *recipe* says which parts
of which files it holds, with each file known by its SHA-256 *digest*. To *publish* a shard is to build it into the
store. *Labels* are a model's hidden states, which NPZ files may hold.
"""

import logging
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager
from pathlib import Path
from statistics import mode
from typing import NamedTuple

from filelock import FileLock

from assets.build import ensure
from assets.planner.plan import AssetPartition, Step
from ops.data.imports.archive import BadFile
from ops.data.imports.catalogue import Catalogue, digest_of
from ops.data.imports.repeats import without_repeats
from ops.data.imports.scanning import Scanner
from ops.data.imports.settings import (
    ContentHashes,
    HashedFile,
    ImportedPolicyRecipe,
    ImportedShard,
    ImportRecipe,
    RecordedRecipe,
    SkippedFile,
)
from ops.data.imports.sharding import ScannedFile, plan_shards
from ops.data.recording.settings import RecordedGame
from ops.envs.settings import CRAFTAX_GAMES
from ops.execution.settings import ExecutionSettings
from ops.policies.settings import ImportedLayout
from resources.errors import BadInput
from resources.files import user_path
from resources.home.garbage import IRREPLACEABLE, REMOVED_MARK, Claim, frozen_claims
from resources.home.layout import Home
from resources.runtime.progress import progress_bar, say
from resources.store.artifact import Artifact
from resources.store.trajectories import Episode, Trajectories

log = logging.getLogger(__name__)

_LEFT_OUT = "Left out %s: %s."


class ImportResult(NamedTuple):
    """The result of importing a dataset says what its name now has, and what this command did."""

    shards: list[Artifact]  # all that the name now has
    added: int  # how many of them are new
    skipped: list[BadFile]


def import_npz(
    paths: Sequence[Path],
    name: str,
    home: Home,
    *,
    num_envs: int | None,
    shard_steps: int,
    with_labels: bool,
    skip_bad: bool,
) -> ImportResult:
    """Add the new steps in these NPZ files to the import `name`, in shards of about `shard_steps` steps."""
    with _lock_import(home, name):
        catalogue = Catalogue.read(home, name)
        scanner = Scanner(home.catalogue(name).with_suffix(".scanned"), num_envs, with_labels)
        bad_files = _BadFiles(len(paths), skip_bad)
        files = _scan_files(paths, scanner, bad_files)
        files = _keep_compatible(files, catalogue, bad_files)

        paths_by_digest = {file.scan.sha256: str(file.path) for file in files}
        contents_by_digest = {file.scan.sha256: file.scan.contents for file in files}
        _update_locations(catalogue, paths_by_digest)
        _record_contents(catalogue, contents_by_digest)  # for earlier shards that lack them

        new_files = without_repeats(files, catalogue.shards, name, with_labels)
        _warn_about_unused_arrays(new_files)
        skipped = [SkippedFile(name=Path(str(error.file)).name, problem=error.problem) for error in bad_files.errors]
        recipes = list(plan_shards(new_files, shard_steps, skipped)) if new_files else []

        _append_shards(catalogue, name, recipes, paths_by_digest)
        _record_contents(catalogue, contents_by_digest)
        shards = _publish_shards(catalogue.shards, catalogue, name, home)
    return ImportResult(shards, added=len(recipes), skipped=bad_files.errors)


def import_minari(folders: Sequence[Path], name: str, home: Home, shard_steps: int, *, replays: bool) -> ImportResult:
    """Add the new episodes of these Minari datasets to the import `name`. `replays` is false with `--no-replay`."""
    from ops.data.imports.from_minari import MinariPlanner  # only this needs Minari

    def read_episodes(shard: ImportedShard) -> Iterator[Episode]:
        return Trajectories(_build_if_missing(step_of_shard(shard), home)).episodes()

    with _lock_import(home, name):
        catalogue = Catalogue.read(home, name)
        paths_by_digest = {digest_of(folder): str(folder) for folder in folders}
        _update_locations(catalogue, paths_by_digest)

        recipes = MinariPlanner(name, catalogue.shards, read_episodes, replays).plan(paths_by_digest, shard_steps)
        _append_shards(catalogue, name, recipes, paths_by_digest)
        shards = _publish_shards(catalogue.shards, catalogue, name, home)
    return ImportResult(shards, added=len(recipes), skipped=[])


def import_game(game: RecordedGame, name: str, home: Home) -> int:
    """Add a recorded game to the import `name` as a shard, unless it is one already. Return how many shards it has."""
    recipe = RecordedRecipe(
        environment=game.env.name,
        steps=len(game.actions) // 2,  # each is two hexadecimal digits
        game=game,
        files=(),
        first_own=0,
        label_width=None,
        texts=(),
        skipped=(),
    )
    with _lock_import(home, name):
        catalogue = Catalogue.read(home, name)
        require_same_game(catalogue, name, game.env.name)
        if all(shard.recipe != recipe for shard in catalogue.shards):
            _append_shards(catalogue, name, [recipe], paths_by_digest={})
            _publish_shards(catalogue.shards[-1:], catalogue, name, home)
    return len(catalogue.shards)


def import_checkpoint(path: Path, name: str, home: Home, stats: Path | None, layout: ImportedLayout | None) -> Artifact:
    """Publish a checkpoint as an `imported_policy`. `stats` is the file of its hidden states' statistics, if any."""
    home.require_writable()
    paths = [path]
    if stats:
        stats = user_path(stats, field="stats")
        if not stats.is_file():
            raise BadInput(f"--stats: there is no file {stats}. Check the path.", file=stats, field="stats")
        paths.append(stats)

    files = []
    locations = {}
    for file_path in paths:
        digest = digest_of(file_path)
        files.append(HashedFile(name=file_path.name, sha256=digest))
        locations[digest] = str(file_path)

    recipe = ImportedPolicyRecipe(files=tuple(files), layout=layout)
    return _build_if_missing(Step(AssetPartition("imported_policy", f"{name}/0"), recipe, (), locations), home)


def remove_import(name: str, home: Home) -> list[Path]:
    """Free an import's name, set its shards and checkpoints aside for `gc`, and return where they now are."""
    home.require_present()
    folders_by_name: dict[str, list[Path]] = {}
    for folder in home.store.folders():
        if folder.parent.name in IRREPLACEABLE:
            import_name = str(Artifact.open(folder).manifest.partition).rpartition("/")[0]
            folders_by_name.setdefault(import_name, []).append(folder)

    known_names = sorted({*home.imports(), *folders_by_name})
    if name not in known_names:
        raise BadInput(f"{home.root} has no import {name}. It has {', '.join(known_names) or 'none'}.", field="name")

    folders = folders_by_name.get(name, [])
    with _lock_import(home, name), frozen_claims(home) as claimed:
        if any((folder.parent.name, folder.name) in claimed for folder in folders):
            raise BadInput(f"A running command is using {name}. Wait for it, or stop it.", field="name")
        home.catalogue(name).unlink(missing_ok=True)
        return [home.store.set_aside(folder, REMOVED_MARK) for folder in folders]


def require_same_game(catalogue: Catalogue, name: str, environment: str) -> None:
    """Refuse to add to the import `name` if its shards are from another game."""
    if not catalogue.shards:
        return
    imported_environment = catalogue.shards[0].recipe.environment
    if imported_environment != environment:
        raise BadInput(
            f"{name} is from {imported_environment}, not {environment}. Choose another --name.", field="name"
        )


def step_of_shard(shard: ImportedShard) -> Step:
    """Return the step that builds a catalogue's shard, whose fingerprint says where the shard is in the store."""
    return Step(AssetPartition("imported", shard.partition), shard.recipe, (), shard.locations)


def _lock_import(home: Home, name: str) -> FileLock:
    """Return the lock that lets one command at a time change the import `name`."""
    home.require_writable()
    home.catalogue(name).parent.mkdir(exist_ok=True)
    return FileLock(home.catalogue(name).with_suffix(".lock"))


def _update_locations(catalogue: Catalogue, paths_by_digest: Mapping[str, str]) -> None:
    """Note where the import's files are now, so that a rebuild finds them even if they have moved."""
    for shard in catalogue.shards:
        for digest in shard.locations.keys() & paths_by_digest.keys():
            shard.locations[digest] = paths_by_digest[digest]


def _record_contents(catalogue: Catalogue, contents_by_digest: Mapping[str, ContentHashes]) -> None:
    """Keep the hashes by which a file's steps are recognised when they come again in another file."""
    for shard in catalogue.shards:
        for digest in shard.locations:
            if digest in contents_by_digest:
                shard.contents.setdefault(digest, contents_by_digest[digest])


def _append_shards(
    catalogue: Catalogue, name: str, recipes: Iterable[ImportRecipe], paths_by_digest: Mapping[str, str]
) -> None:
    """Add a shard for each recipe to the catalogue, in memory only."""
    for recipe in recipes:
        partition = f"{name}/{len(catalogue.shards)}"
        locations = {file.sha256: paths_by_digest[file.sha256] for file in recipe.files}
        catalogue.shards.append(ImportedShard(partition=partition, recipe=recipe, locations=locations))


def _publish_shards(shards: Sequence[ImportedShard], catalogue: Catalogue, name: str, home: Home) -> list[Artifact]:
    """Build those of the shards that the store lacks, and only then save the catalogue that lists them."""
    steps = [step_of_shard(shard) for shard in shards]
    with closing(Claim(home, [(step.asset, step.fingerprint) for step in steps])):
        artifacts = [_build_if_missing(step, home) for step in steps]
        catalogue.write(home, name)
    return artifacts


def _build_if_missing(step: Step, home: Home) -> Artifact:
    artifact, was_built = ensure(step, home.store, ExecutionSettings())
    if was_built:
        say(f"built   {step.name} in {artifact.manifest.timings.seconds:.1f} s")
    return artifact


class _BadFiles:
    """A bad file ends the import, except that with `--skip-bad` it is listed here and left out."""

    def __init__(self, file_count: int, skip_bad: bool) -> None:
        self._file_count = file_count
        self._skip_bad = skip_bad
        self.errors: list[BadFile] = []

    @contextmanager
    def checking(self, path: Path) -> Iterator[None]:
        """Deal with a `BadFile` that the block raises for this file. Skipping every file ends the import too."""
        try:
            yield
        except BadFile as error:
            self.errors.append(error)
            if self._skip_bad and len(self.errors) < self._file_count:
                log.warning(_LEFT_OUT, path, error.problem)
                return

            message = f"{error.message} Nothing was imported."
            if self._file_count > 1 and not self._skip_bad:
                message += " --skip-bad leaves such files out."
            raise BadInput(message, file=path, field=error.field) from None


def _scan_files(paths: Sequence[Path], scanner: Scanner, bad_files: _BadFiles) -> list[ScannedFile]:
    """Check each file by itself, and return the sound ones."""
    files = []
    with progress_bar("checking", len(paths), "files") as advance:
        for path in paths:
            with bad_files.checking(path):
                files.append(ScannedFile(path, scanner.scan(path)))
            advance(1)
    return files


def _keep_compatible(files: Sequence[ScannedFile], catalogue: Catalogue, bad_files: _BadFiles) -> list[ScannedFile]:
    """Return the files that agree with each other, and with the import's shards, in their game and label width."""
    environment = _environment_of_import(files, catalogue)
    label_width = next((shard.recipe.label_width for shard in catalogue.shards if shard.recipe.label_width), None)

    compatible_files = []
    for file in files:
        scan = file.scan
        with bad_files.checking(file.path):
            if scan.environment != environment:
                raise BadFile(file.path, f"it is from {scan.environment}, and the other files from {environment}")
            if label_width and scan.label_width not in (None, label_width):
                problem = f"hidden_state is {scan.label_width} wide, and {label_width} in the files before it"
                raise BadFile(file.path, problem)
            label_width = label_width or scan.label_width
            compatible_files.append(file)
    return compatible_files


def _environment_of_import(files: Sequence[ScannedFile], catalogue: Catalogue) -> str:
    """Return the game of the import's shards, or else of its first Craftax file, or else of most of its files."""
    if catalogue.shards:
        return catalogue.shards[0].recipe.environment

    # A file of a wrong shape passes for one of another game, and must not push the healthy ones out.
    environments = [file.scan.environment for file in files]
    for environment in environments:
        if environment in CRAFTAX_GAMES:
            return environment
    return mode(environments)


def _warn_about_unused_arrays(files: Sequence[ScannedFile]) -> None:
    unused_keys = dict.fromkeys(key for file in files for key in file.scan.left_out)
    for key in unused_keys:
        reason = "returns are computed anew" if key == "return_to_go" else "it needs pickle, or is not text"
        log.warning(_LEFT_OUT, key, reason)
