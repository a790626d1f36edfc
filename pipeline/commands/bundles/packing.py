"""`craftline bundle`: gathering a result, and proving that its short file plans the very same steps."""

import tempfile
from collections.abc import Mapping, Sequence
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from typing import Any

import yaml

from assets.experiment.sweeps import variants_of
from assets.planner.plan import Plan, make_plan
from assets.planner.sources import with_imports
from assets.planner.status import PlanStatus
from assets.settings import Experiment
from ops.data.imports.catalogue import Catalogue
from pipeline.commands.bundles.portable import Packer, short_file
from pipeline.commands.bundles.secrets import SecretScanner
from pipeline.experiments import load_experiment
from resources.errors import BadInput
from resources.home.garbage import Claim
from resources.home.layout import Home
from resources.models.revisions import ModelResolver
from resources.store.artifact import Artifact
from resources.store.bundle_file import EXPERIMENT, Index, pack
from resources.store.manifest import MANIFEST
from resources.store.store import PUBLISHED

_HEADER = "# Written by `craftline bundle`. Every setting that is not here has its default.\n"


def write_bundle(experiment: Experiment, home: Home, target: Path) -> Index:
    if target.exists() or not target.parent.is_dir():
        problem = "is there already" if target.exists() else "is in a folder that does not exist"
        raise BadInput(f"{target} {problem}. Choose another with --output.", file=target, field="output")
    home.require_present()
    models = ModelResolver(home.models, online=False)
    plans = [make_plan(with_imports(variant, home), models) for variant in variants_of(experiment)]
    with (
        closing(Claim(home, [key for plan in plans for key in plan.artifacts])),
        tempfile.TemporaryDirectory(prefix=f".{target.name}.", dir=target.parent) as draft,
    ):
        artifacts = {own.path: own for plan in plans for own in _fresh(plan, home, experiment.source.name)}
        locations = {
            name: own for plan in plans for step in plan.steps.values() for name, own in step.locations.items()
        }
        packer = Packer(folder := Path(draft) / "bundle", locations)
        text = _HEADER + yaml.safe_dump(
            short_file(experiment, plans, packer), sort_keys=False, allow_unicode=True, default_flow_style=None
        )
        folder.mkdir(exist_ok=True)
        (folder / EXPERIMENT).write_text(text, "utf-8")
        for name in {name for plan in plans for name in plan.experiment.dataset.import_names}:
            shards = Catalogue.read(home, name).shards
            moved = [shard.model_copy(update={"locations": packer.locations(shard.locations)}) for shard in shards]
            Catalogue(shards=moved).write(Home(folder), name)
        index = Index(
            name=experiment.name, models=(known := _known(models, plans)), plans=_replanned(folder, known, plans)
        )

        files: dict[str, Path] = {}
        sources: dict[str, Path | str] = {
            **packer.originals,
            EXPERIMENT: f"`craftline config {experiment.source.name}`",
        }
        for artifact in artifacts.values():
            place = f"{PUBLISHED}/{artifact.manifest.asset}/{artifact.manifest.fingerprint}"
            packer.write_manifest(artifact.manifest, folder / place)
            sources[f"{place}/{MANIFEST}"] = artifact.path / MANIFEST
            files |= {f"{place}/{name}": artifact.verified_path(name) for name in artifact.manifest.files}
        written = {str(path.relative_to(folder)): path for path in sorted(folder.rglob("*")) if path.is_file()}
        _require_no_secret(index, written | files, sources | files)
        index = pack(index, written | files, packed := Path(draft) / "bundle.zip")
        packed.rename(target)
    return index


def _require_no_secret(index: Index, files: Mapping[str, Path], sources: Mapping[str, Path | str]) -> None:
    """Check all that is packed. `sources` says where the user can find each file, and the first are checked first."""
    scanner = SecretScanner()
    for name in dict.fromkeys([*sources, *files]):
        scanner.check_text(name, "The name of one of the experiment's files")
        scanner.check_file(files[name], sources.get(name, name))
    scanner.check_text(index.model_dump_json(), "The name of the experiment, of a step or of a model")


def _fresh(plan: Plan, home: Home, source: str) -> list[Artifact]:
    status = PlanStatus(plan, home)
    if state := next((state for state in status.states.values() if state.state != "fresh"), None):
        raise BadInput(f"{plan.experiment.name}: {state.name} is {state.state}. Run `craftline run {source}` first.")
    return list(filter(None, status.present.values()))


def _known(models: ModelResolver, plans: Sequence[Plan]) -> dict[str, Any]:
    """By commit, so that no name in the other home comes to mean another model."""
    commits = {revision for plan in plans for revision in plan.revisions.values()}
    by_commit = {
        f"{key.rpartition('@')[0]}@{model['revision']}": model
        for key, model in models.learned.items()
        if model.get("revision") in commits
    }
    return by_commit | {key: asdict(traits) for key, traits in models.traits_used.items()}


def _replanned(folder: Path, models: dict[str, Any], plans: Sequence[Plan]) -> dict[str, dict[str, str]]:
    """As the other home will, which has only what is in the bundle."""
    (bare := Home(folder)).models.update(models)
    resolver, again = ModelResolver(bare.models, online=False), {}
    bare.models.path.unlink(missing_ok=True)
    for variant, plan in zip(variants_of(load_experiment(folder / EXPERIMENT)), plans, strict=True):
        steps = make_plan(with_imports(variant, bare), resolver).steps
        for node, step in plan.steps.items():
            if node not in steps or steps[node].fingerprint != step.fingerprint:
                raise BadInput(
                    f"{plan.experiment.name}: {node.name} would be stale in another home, so nothing was packed. Keep "
                    "your modules beside the experiment file, and sweep models as named variants."
                )
        again[variant.name] = {node.name: step.fingerprint for node, step in steps.items()}
    return again
