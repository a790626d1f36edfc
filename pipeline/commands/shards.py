"""What `export` and `inspect` are pointed at: an artifact's folder, an import's name, or an experiment."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from assets.experiment.assignments import NAMED
from assets.experiment.loading import assemble, read_overrides
from assets.experiment.sweeps import variants_of
from assets.planner.plan import AssetPartition
from assets.planner.status import status_of
from assets.settings import VARIANTS
from ops.data.imports.catalogue import Catalogue
from ops.data.settings import GAME
from ops.data.views import ShardView
from pipeline.commands.importing import steps_of
from pipeline.experiments import load_experiment
from resources.errors import BadInput
from resources.files import user_path
from resources.home.layout import Home
from resources.store.artifact import Artifact
from resources.store.lineage import lineage
from resources.store.manifest import MANIFEST
from resources.store.store import ArtifactStore
from resources.store.trajectories import SHARD_ASSETS

PER_SHARD = (*SHARD_ASSETS, "returns", "prompts", "generations", "hidden_states")
GAMMA = "returns.gamma"


def find_shards(sources: Sequence[str], home: Home, overrides: Sequence[str]) -> list[ShardView]:
    stated = read_overrides(overrides)
    if all(is_artifact(source) or source in home.imports() for source in sources):
        for key, _, origin in stated:
            if key != GAMMA:
                raise origin.refuse(f"{key} is fixed by these shards. Only {GAMMA} can be set.", key)
    views = [view for source in sources for view in _shards_of(source, home, overrides)]
    if len(environments := {view.shard.environment for view in views}) > 1:
        raise BadInput(f"These shards are from {' and '.join(sorted(environments))}. Give one game's at a time.")
    if len({view.reward for view in views}) > 1:
        raise BadInput("These shards have different rewards. Give those of one at a time.", field="returns.reward")
    if chosen := [assignment for assignment in stated if assignment.key == GAMMA]:
        gamma = assemble(chosen).returns.gamma
        return [replace(view, gamma=gamma) for view in views]
    if len(gammas := sorted({view.gamma for view in views})) > 1:
        raise BadInput(
            f"These shards' returns are discounted by {' and '.join(map(str, gammas))}. "
            f"Choose one for all, with --set {GAMMA}=VALUE.",
            field=GAMMA,
        )
    return views


def is_artifact(source: str) -> bool:
    return (user_path(source) / MANIFEST).is_file()


def _shards_of(source: str, home: Home, overrides: Sequence[str]) -> list[ShardView]:
    if is_artifact(source):
        artifact = Artifact.open(source, *PER_SHARD)
        ancestors = lineage(ArtifactStore.holding(artifact) or home.store, [artifact])
        found = [ancestor for _, ancestor in ancestors if ancestor]
        if not any(ancestor.manifest.asset in SHARD_ASSETS for ancestor in found):
            lost = " and ".join(sorted({ref.asset for ref, ancestor in ancestors if ancestor is None}))
            raise BadInput(
                f"The {lost} behind {artifact.path} are no longer in the store. Run its experiment again.",
                file=artifact.path,
            )
        return [ShardView.of(found)]
    if source in home.imports():
        steps = steps_of(Catalogue.read(home, source))
        return [ShardView(Artifact.open(home.store.path(step.asset, step.fingerprint))) for step in steps]
    return _shards_of_experiment(source, home, overrides)


def _shards_of_experiment(source: str, home: Home, overrides: Sequence[str]) -> list[ShardView]:
    experiment = load_experiment(source, overrides)
    experiment.require_main_study("Only the main study has trajectories.")
    if key := next((key for key, values in experiment.sweep.items() if len(values) > 1), None):
        choice = f"{NAMED}=NAME" if key == VARIANTS else f"{key}=VALUE"
        raise BadInput(f"{source} is a sweep. Choose a variant, with --set {choice}.", field="sweep")
    [experiment] = variants_of(experiment)
    status, fresh = status_of(experiment, home, with_unread=True), defaultdict(list)
    for node, artifact in status.present.items():
        if artifact and status.states[node].state == "fresh":
            fresh[node.asset].append(artifact)
    shards = status.plan.experiment.dataset.partitions
    needed = "trajectories" if experiment.returns.reward == GAME else "returns"
    if (count := min(len(fresh["trajectories"]), len(fresh[needed]))) < len(shards):
        raise BadInput(
            f"{home.root} has {needed} for {count} of the {len(shards)} shards of {experiment.name}. "
            f"Run `craftline run {source}` first, or give a shard's folder."
        )
    # What only some shards have is left out, so that all rows have the same columns.
    whole = [
        fresh[asset]
        for asset in ("trajectories", "returns", "prompts", "generations", "hidden_states")
        if len(fresh[asset]) == len(shards)
    ]
    stats = status.plan.steps.get(AssetPartition("hidden_stats", None))
    layer = stats.settings["labeller"]["layer"] if stats else None
    return [replace(ShardView.of(own, layer), gamma=experiment.returns.gamma) for own in zip(*whole, strict=True)]
