"""`craftline import`: checking all the files, and publishing what is new."""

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
from ops.data.imports.repeats import new_parts_of
from ops.data.imports.scanning import Scanner
from ops.data.imports.settings import (
    Contents,
    File,
    ImportedPolicyRecipe,
    ImportedShard,
    ImportRecipe,
    RecordedRecipe,
    Skipped,
)
from ops.data.imports.sharding import ScannedFile, plan_shards
from ops.data.recording.settings import Played
from ops.envs.settings import GAMES
from ops.execution.settings import ExecutionSettings
from ops.policies.settings import Layout
from resources.errors import BadInput
from resources.files import user_path
from resources.home.garbage import IRREPLACEABLE, REMOVED, Claim, frozen_claims
from resources.home.layout import Home
from resources.runtime.progress import progress_bar, say
from resources.store.artifact import Artifact
from resources.store.trajectories import Episode, Trajectories

log = logging.getLogger(__name__)

_LEFT_OUT = "Left out %s: %s."


class Imported(NamedTuple):
    shards: list[Artifact]  # all that the name now has
    added: int
    skipped: list[BadFile]


def import_trajectories(
    paths: Sequence[Path],
    name: str,
    home: Home,
    *,
    num_envs: int | None,
    shard_steps: int,
    with_labels: bool,
    skip_bad: bool,
) -> Imported:
    with _lock(home, name):
        catalogue = Catalogue.read(home, name)
        scanner = Scanner(home.catalogue(name).with_suffix(".scanned"), num_envs, with_labels)
        files, bad = _scan(paths, scanner, catalogue, skip_bad)
        places = {file.scan.sha256: str(file.path) for file in files}
        contents = {file.scan.sha256: file.scan.contents for file in files}
        _follow_moves(catalogue, places)
        _note_contents(catalogue, contents)
        new = new_parts_of(files, catalogue.shards, name, with_labels)
        _warn_about(new)
        skipped = [Skipped(name=Path(str(error.file)).name, problem=error.problem) for error in bad]
        recipes = plan_shards(new, shard_steps, skipped) if new else ()
        shards, added = _add(recipes, places, contents, catalogue, name, home)
    return Imported(shards, added, bad)


def import_minari(folders: Sequence[Path], name: str, home: Home, shard_steps: int, *, replays: bool) -> Imported:
    from ops.data.imports.from_minari import MinariPlanner

    def episodes_of(shard: ImportedShard) -> Iterator[Episode]:
        return Trajectories(_publish(_step_of(shard), home)).episodes()

    with _lock(home, name):
        catalogue = Catalogue.read(home, name)
        places = {digest_of(folder): str(folder) for folder in folders}
        _follow_moves(catalogue, places)
        recipes = MinariPlanner(name, catalogue.shards, episodes_of, replays).plan(places, shard_steps)
        return Imported(*_add(recipes, places, {}, catalogue, name, home), [])


def _follow_moves(catalogue: Catalogue, places: Mapping[str, str]) -> None:
    """Note where the import's files are now, so that a rebuild finds them."""
    for shard in catalogue.shards:
        shard.locations.update({digest: places[digest] for digest in shard.locations.keys() & places})


def _note_contents(catalogue: Catalogue, contents: Mapping[str, Contents]) -> None:
    """Keep what tells a file's steps when they come again in another file."""
    for shard in catalogue.shards:
        for digest in shard.locations:
            if digest in contents:
                shard.contents.setdefault(digest, contents[digest])


def _add(
    recipes: Iterable[ImportRecipe],
    places: Mapping[str, str],
    contents: Mapping[str, Contents],
    catalogue: Catalogue,
    name: str,
    home: Home,
) -> tuple[list[Artifact], int]:
    """Returns all the name's shards, and how many are new. `places` and `contents` are by each file's digest."""
    before = len(catalogue.shards)
    for number, recipe in enumerate(recipes, start=before):
        locations = {source.sha256: places[source.sha256] for source in recipe.files}
        catalogue.shards.append(ImportedShard(partition=f"{name}/{number}", recipe=recipe, locations=locations))
    _note_contents(catalogue, contents)
    steps = steps_of(catalogue)
    with closing(Claim(home, [(step.asset, step.fingerprint) for step in steps])):
        shards = [_publish(step, home) for step in steps]
        catalogue.write(home, name)  # last, so that no experiment trains on half an import
    return shards, len(shards) - before


def import_game(game: Played, name: str, home: Home) -> int:
    """Add a recorded game as a shard, unless it is one already. Returns how many shards the name has."""
    no_files = {"files": (), "first_own": 0, "label_width": None, "texts": (), "skipped": ()}
    about = {"environment": game.env.name, "steps": len(game.actions) // 2, "game": game}
    recipe = RecordedRecipe.model_validate(no_files | about)
    with _lock(home, name):
        require_same_game(home, name, game.env.name)
        catalogue = Catalogue.read(home, name)
        if all(shard.recipe != recipe for shard in catalogue.shards):
            catalogue.shards.append(
                ImportedShard(partition=f"{name}/{len(catalogue.shards)}", recipe=recipe, locations={})
            )
            step = steps_of(catalogue)[-1]
            with closing(Claim(home, [(step.asset, step.fingerprint)])):
                _publish(step, home)
                catalogue.write(home, name)
    return len(catalogue.shards)


def require_same_game(home: Home, name: str, environment: str) -> int:
    """Returns how many shards the name has."""
    shards = Catalogue.read(home, name).shards
    if shards and (own := shards[0].recipe.environment) != environment:
        raise BadInput(f"{name} is from {own}, not {environment}. Choose another --name.", field="name")
    return len(shards)


def import_checkpoint(path: Path, name: str, home: Home, stats: Path | None, layout: Layout | None) -> Artifact:
    home.require_writable()
    if stats and not (stats := user_path(stats, field="stats")).is_file():
        raise BadInput(f"--stats: there is no file {stats}. Check the path.", file=stats, field="stats")
    files = [(file, File(name=file.name, sha256=digest_of(file))) for file in filter(None, [path, stats])]
    recipe = ImportedPolicyRecipe(files=tuple(entry for _, entry in files), layout=layout)
    locations = {entry.sha256: str(file) for file, entry in files}
    return _publish(Step(AssetPartition("imported_policy", f"{name}/0"), recipe, (), locations), home)


def remove_import(name: str, home: Home) -> list[Path]:
    """Returns where its shards and checkpoints now are."""
    home.require_present()
    folders = [folder for folder in home.store.folders() if folder.parent.name in IRREPLACEABLE]
    names = {folder: str(Artifact.open(folder).manifest.partition).rpartition("/")[0] for folder in folders}
    if name not in (known := sorted({*home.imports(), *names.values()})):
        raise BadInput(f"{home.root} has no import {name}. It has {', '.join(known) or 'none'}.", field="name")
    own = [folder for folder in folders if names[folder] == name]
    with _lock(home, name), frozen_claims(home) as claimed:
        if any((folder.parent.name, folder.name) in claimed for folder in own):
            raise BadInput(f"A running command is using {name}. Wait for it, or stop it.", field="name")
        home.catalogue(name).unlink(missing_ok=True)
        return [home.store.set_aside(folder, REMOVED) for folder in own]


def steps_of(catalogue: Catalogue) -> list[Step]:
    return list(map(_step_of, catalogue.shards))


def _step_of(shard: ImportedShard) -> Step:
    return Step(AssetPartition("imported", shard.partition), shard.recipe, (), shard.locations)


def _lock(home: Home, name: str) -> FileLock:
    home.require_writable()
    home.catalogue(name).parent.mkdir(exist_ok=True)
    return FileLock(home.catalogue(name).with_suffix(".lock"))


def _publish(step: Step, home: Home) -> Artifact:
    artifact, was_built = ensure(step, home.store, ExecutionSettings())
    if was_built:
        say(f"built   {step.name} in {artifact.manifest.timings.seconds:.1f} s")
    return artifact


def _scan(
    paths: Sequence[Path], scanner: Scanner, catalogue: Catalogue, skip_bad: bool
) -> tuple[list[ScannedFile], list[BadFile]]:
    bad: list[BadFile] = []

    @contextmanager
    def checking(path: Path) -> Iterator[None]:
        try:
            yield
        except BadFile as error:
            bad.append(error)
            if not skip_bad or len(bad) == len(paths):
                advice = " --skip-bad leaves such files out." * (len(paths) > 1 and not skip_bad)
                raise BadInput(f"{error.message} Nothing was imported.{advice}", file=path, field=error.field) from None
            log.warning(_LEFT_OUT, path, error.problem)

    scanned, files = [], []
    with progress_bar("checking", len(paths), "files") as advance:
        for path in paths:
            with checking(path):
                scanned.append(ScannedFile(path, scanner.scan(path)))
            advance(1)
    recipes = [shard.recipe for shard in catalogue.shards]
    width = next((recipe.label_width for recipe in recipes if recipe.label_width), None)
    # A file of a wrong shape passes for one of another game, and must not push the healthy ones out.
    games = [file.scan.environment for file in scanned]
    environment = recipes[0].environment if recipes else next(filter(GAMES.get, games), None) or mode(games)
    for file in scanned:
        path, scan = file.path, file.scan
        with checking(path):
            if scan.environment != environment:
                raise BadFile(path, f"it is from {scan.environment}, and the other files from {environment}")
            if width and scan.label_width not in (None, width):
                raise BadFile(path, f"hidden_state is {scan.label_width} wide, and {width} in the files before it")
            width = width or scan.label_width
            files.append(file)
    return files, bad


def _warn_about(files: Sequence[ScannedFile]) -> None:
    for key in dict.fromkeys(key for file in files for key in file.scan.left_out):
        is_return = key == "return_to_go"
        log.warning(_LEFT_OUT, key, "returns are computed anew" if is_return else "it needs pickle, or is not text")
