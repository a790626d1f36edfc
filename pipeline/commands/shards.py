"""Commands that read a dataset find its shards here, from an artifact's folder, an import's name or an experiment.

A *shard* is one piece of the dataset, with a number of episodes. A `ShardView` reads one together with what was made
from it, such as its returns and a model's hidden states. An *artifact* is a built partition of an asset, and is *fresh*
if it is up to date. The *home* is the folder that holds the store of them. An *import* is a dataset that was added to
it under a name.
"""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from assets.experiment.assignments import VARIANTS_KEY
from assets.experiment.loading import assemble, read_overrides
from assets.experiment.sweeps import variants_of
from assets.planner.plan import AssetPartition
from assets.planner.status import PlanStatus, status_of
from assets.settings import VARIANTS, Experiment
from ops.data.imports.catalogue import Catalogue
from ops.data.settings import GAME_REWARD
from ops.data.views import ShardView
from pipeline.addresses import find_artifact, names_an_artifact
from pipeline.commands.importing import step_of_shard
from pipeline.experiments import load_experiment
from resources.errors import BadInput
from resources.home.layout import Home
from resources.store.artifact import Artifact
from resources.store.lineage import lineage
from resources.store.store import ArtifactStore
from resources.store.trajectories import SHARD_ASSETS

_ASSETS_MADE_FROM_A_SHARD = ("returns", "prompts", "writings", "generations", "hidden_states")
_GAMMA_KEY = "returns.gamma"


def find_shards(sources: Sequence[str], home: Home, overrides: Sequence[str]) -> list[ShardView]:
    """Return a view of each shard that the sources name. They must share one game, one reward and one discount.

    `overrides` apply to the sources that are experiments, except that `returns.gamma` applies to all.
    """
    assignments = read_overrides(overrides)
    names_no_experiment = all(names_an_artifact(source) or source in home.imports() for source in sources)
    if names_no_experiment:
        for key, _, origin in assignments:
            if key != _GAMMA_KEY:
                raise origin.refuse(f"{key} is fixed by these shards. Only {_GAMMA_KEY} can be set.", key)

    views = [view for source in sources for view in _shards_of_source(source, home, overrides)]
    _require_one_game_and_reward(views)

    gamma_assignments = [assignment for assignment in assignments if assignment.key == _GAMMA_KEY]
    if gamma_assignments:
        gamma = assemble(gamma_assignments).returns.gamma
        return [replace(view, gamma=gamma) for view in views]
    _require_one_gamma(views)
    return views


def _require_one_game_and_reward(views: Sequence[ShardView]) -> None:
    environments = sorted({view.shard.environment for view in views})
    if len(environments) > 1:
        raise BadInput(f"These shards are from {' and '.join(environments)}. Give one game's at a time.")
    if len({view.reward for view in views}) > 1:
        raise BadInput("These shards have different rewards. Give those of one at a time.", field="returns.reward")


def _require_one_gamma(views: Sequence[ShardView]) -> None:
    gammas = sorted({view.gamma for view in views})
    if len(gammas) > 1:
        raise BadInput(
            f"These shards' returns are discounted by {' and '.join(map(str, gammas))}. "
            f"Choose one for all, with --set {_GAMMA_KEY}=VALUE.",
            field=_GAMMA_KEY,
        )


def _shards_of_source(source: str, home: Home, overrides: Sequence[str]) -> list[ShardView]:
    if names_an_artifact(source):
        return [_shard_behind_artifact(find_artifact(source, home), home)]
    if source in home.imports():
        return _shards_of_import(source, home)
    return _shards_of_experiment(source, home, overrides)


def _shard_behind_artifact(path: Path, home: Home) -> ShardView:
    """Return the view of a shard, or of something made from one together with all that it was made from."""
    artifact = Artifact.open(path, *SHARD_ASSETS, *_ASSETS_MADE_FROM_A_SHARD)
    ancestors = lineage(ArtifactStore.holding(artifact) or home.store, [artifact])
    present = [ancestor.artifact for ancestor in ancestors if ancestor.artifact]

    if not any(ancestor.manifest.asset in SHARD_ASSETS for ancestor in present):
        lost_assets = sorted({ancestor.ref.asset for ancestor in ancestors if ancestor.artifact is None})
        raise BadInput(
            f"The {' and '.join(lost_assets)} behind {artifact.path} are no longer in the store. "
            "Run its experiment again.",
            file=artifact.path,
        )
    return ShardView.of(present)


def _shards_of_import(name: str, home: Home) -> list[ShardView]:
    steps = [step_of_shard(shard) for shard in Catalogue.read(home, name).shards]
    return [ShardView(Artifact.open(home.store.path(step.asset, step.fingerprint))) for step in steps]


def _shards_of_experiment(source: str, home: Home, overrides: Sequence[str]) -> list[ShardView]:
    """Return the experiment's shards, each with those of its fresh artifacts that every other shard has too."""
    experiment = _load_one_variant(source, home, overrides)
    status = status_of(experiment, home, with_unread=True)
    fresh_by_asset = _fresh_artifacts_by_asset(status)
    shard_count = len(status.plan.experiment.dataset.partitions)

    # A learned reward is read from the `returns`, and the game's own from the shard.
    required_asset = "trajectories" if experiment.returns.reward == GAME_REWARD else "returns"
    ready_count = min(len(fresh_by_asset["trajectories"]), len(fresh_by_asset[required_asset]))
    if ready_count < shard_count:
        raise BadInput(
            f"{home.root} has {required_asset} for {ready_count} of the {shard_count} shards of {experiment.name}. "
            f"Run `craftline run {source}` first, or give a shard's folder."
        )

    # An asset that only some shards have is left out, so that all rows have the same columns.
    complete_assets = [
        fresh_by_asset[asset]
        for asset in ("trajectories", *_ASSETS_MADE_FROM_A_SHARD)
        if len(fresh_by_asset[asset]) == shard_count
    ]
    # Hidden states may be saved for several layers. The one that the arms read is in the recipe of `hidden_stats`.
    stats_step = status.plan.steps.get(AssetPartition("hidden_stats", None))
    layer = stats_step.settings["labeller"]["layer"] if stats_step else None
    return [
        replace(ShardView.of(shard_artifacts, layer), gamma=experiment.returns.gamma)
        for shard_artifacts in zip(*complete_assets, strict=True)
    ]


def _load_one_variant(source: str, home: Home, overrides: Sequence[str]) -> Experiment:
    """Load an experiment of the main study, and refuse a sweep unless the overrides leave one variant of it."""
    experiment = load_experiment(source, overrides, home=home.root)
    experiment.require_main_study("Only the main study has trajectories.")
    for key, values in experiment.sweep.items():
        if len(values) > 1:
            override = f"{VARIANTS_KEY}=NAME" if key == VARIANTS else f"{key}=VALUE"
            raise BadInput(f"{source} is a sweep. Choose a variant, with --set {override}.", field="sweep")
    [variant] = variants_of(experiment)
    return variant


def _fresh_artifacts_by_asset(status: PlanStatus) -> defaultdict[str, list[Artifact]]:
    """Return each asset's fresh artifacts, in the order of their partitions."""
    fresh_by_asset = defaultdict(list)
    for node, artifact in status.artifacts.items():
        if artifact and status.states[node].state == "fresh":
            fresh_by_asset[node.asset].append(artifact)
    return fresh_by_asset
