"""Evaluating or filming one checkpoint, outside any experiment's plan."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from assets.build import ensure
from assets.experiment.assignments import CONDITIONS, Assignment, Origin
from assets.experiment.loading import assemble, read_overrides
from assets.games import GameCheck, games_played_by
from assets.pinning import Pinned
from assets.planner.plan import Address, AssetPartition, Step
from assets.registry import KINDS, MAIN, POLICY_LOADERS
from assets.settings import Experiment
from assets.tracking import track_checkpoint, track_evaluation
from ops.evaluation.settings import ConditionRecipe, EvaluationRecipe, EvaluationSettings, VideoRecipe
from ops.llm.labels.identity import require_same_identity, require_same_vectors
from ops.llm.labels.labelling import load_labelling
from ops.llm.labels.settings import LabellerSpec
from ops.policies.arms import live_labels_of
from ops.policies.card import PolicyCard
from pipeline.experiments import load_experiment
from resources.errors import BadInput
from resources.home.garbage import Claim
from resources.home.layout import Home
from resources.models.revisions import ModelResolver
from resources.store.artifact import Artifact
from resources.store.lineage import lineage

ADJUSTABLE = ("evaluation.", "labeller.", "execution.")


class _Planned(NamedTuple):
    step: Step
    inputs: list[Artifact]
    experiment: Experiment
    pinned: Pinned | None = None


def evaluate_checkpoint(
    path: Path, home: Home, overrides: Sequence[str], source: str | None = None, server_url: str | None = None
) -> list[Artifact]:
    """Publish an evaluation, and then one for each condition, and attach them to the checkpoint's MLflow run.

    The environment is the checkpoint's. So is the labeller, unless the experiment `source` or an override
    names one; then it must turn out to be the same.
    """
    planned = _plan(Artifact.open(path, *POLICY_LOADERS), home, overrides, source, server_url)
    steps = [planned.step, *(_under(name, planned) for name in planned.experiment.evaluation.conditions)]
    _require_same_games(steps, planned.inputs, home, planned.experiment)
    from resources.tracking.mlflow_tracker import Tracker  # slow to import, so it comes after the refusals

    tracker, (_, inputs, experiment, _), evaluations = Tracker(home), planned, []
    for step in steps:
        with _claim(home, step, inputs):
            evaluations.append(ensure(step, home.store, experiment.execution, inputs=inputs).artifact)
            run_id = track_checkpoint(tracker, home.store, experiment.name, inputs[0])
            track_evaluation(tracker, run_id, evaluations[-1])
    return evaluations


def _under(condition: str, planned: _Planned) -> Step:
    step, [checkpoint], _, pinned = planned
    if KINDS[checkpoint.manifest.asset].group != MAIN.name:
        problem = f"{checkpoint.manifest.name} is not from the main study, which alone has {CONDITIONS}."
        raise BadInput(f"{problem} Leave them out.", field=CONDITIONS)
    trained = step.recipe
    assert pinned
    assert isinstance(trained, EvaluationRecipe)
    recipe = ConditionRecipe.part_of(trained, condition=pinned.condition(condition, trained.env, trained.labeller))
    node = AssetPartition("evaluation_condition", f"{recipe.player}/{condition}/{recipe.training_seed}")
    return Step(node, recipe, step.inputs, {**step.locations, **pinned.locations})


def film(path: Path, home: Home, overrides: Sequence[str], source: str | None, world: int, steps: int) -> Artifact:
    """Publish a video of a checkpoint as `evaluate` would play it, or of the player of an evaluation as it did."""
    artifact = Artifact.open(path, *POLICY_LOADERS, "evaluation")
    if artifact.manifest.asset == "evaluation":
        step, inputs, experiment, _ = _plan_again(artifact, home, overrides, source)
    else:
        step, inputs, experiment, _ = _plan(artifact, home, overrides, source, None)
    recipe = VideoRecipe.part_of(step.recipe, world=world, steps=steps, notes_unseen_texts=False)
    step = Step(AssetPartition("video", step.node.partition), recipe, step.inputs, step.locations)
    _require_same_games([step], inputs, home, experiment)
    with _claim(home, step, inputs):
        return ensure(step, home.store, experiment.execution, inputs=inputs).artifact


def _require_same_games(steps: Sequence[Step], inputs: Sequence[Artifact], home: Home, experiment: Experiment) -> None:
    """Compare the games with all that led to the checkpoint, and with what these steps would reuse."""
    if any(map(games_played_by, steps)):
        ancestors = [ancestor.artifact for ancestor in lineage(home.store, inputs)]
        reused = [home.store.find(step.asset, step.fingerprint) for step in steps]
        GameCheck.of(steps, [artifact for artifact in (*ancestors, *reused) if artifact], experiment.execution)()


def _claim(home: Home, step: Step, inputs: Sequence[Artifact]) -> closing[Claim]:
    held = [(artifact.manifest.asset, artifact.manifest.fingerprint) for artifact in inputs]
    return closing(Claim(home, [(step.asset, step.fingerprint), *held]))


def _plan_again(evaluation: Artifact, home: Home, overrides: Sequence[str], source: str | None) -> _Planned:
    manifest = evaluation.manifest
    assignments = read_overrides(overrides)
    for key, _, origin in assignments:
        if not key.startswith("execution."):
            raise origin.refuse(f"{key} is fixed by the evaluation. Give its checkpoint instead.", key)
    inputs = list(filter(None, map(home.store.find_build, manifest.inputs)))
    if len(inputs) < len(manifest.inputs):
        raise BadInput(f"The checkpoint behind {evaluation.path} is no longer in the store.", file=evaluation.path)
    home.require_writable()
    recipe = EvaluationRecipe(**{key: value for key, value in manifest.settings.items() if key != "frames"})
    addresses = tuple(_address(found, home) for found in inputs)
    step = Step(AssetPartition("evaluation", manifest.partition), recipe, addresses, manifest.locations)
    return _Planned(step, inputs, load_experiment(source, overrides) if source else assemble(assignments))


def _plan(
    checkpoint: Artifact, home: Home, overrides: Sequence[str], source: str | None, server_url: str | None
) -> _Planned:
    card = PolicyCard.read(checkpoint)
    if (env := card.env) is None:
        raise BadInput(
            f"{checkpoint.manifest.name} takes {card.observation_size} values and has {card.action_count} actions, "
            "which fits no Craftax game. Use it through load_policy.",
            file=checkpoint.path,
        )
    labels = live_labels_of(card.player)
    if server_url and not (labels.runs_model if labels else card.reads_live_labels):
        raise BadInput(
            f"{checkpoint.manifest.name} reads no live labels of a model. Leave out the server.", field="server-url"
        )
    if server_url:
        overrides = [*overrides, "labeller.backend=http", "labeller.layers=[]", f"execution.server_url={server_url}"]
    assignments = read_overrides(overrides)
    for key, _, origin in assignments:
        if not key.startswith(ADJUSTABLE):
            raise origin.refuse(
                f"{key} is fixed by the checkpoint. Set keys of evaluation, labeller or execution.", key
            )
    experiment = (
        load_experiment(source, overrides)
        if source
        else assemble([*_own_labeller(checkpoint, card, assignments), *assignments])
    )
    home.require_writable()
    pinned = Pinned(experiment, ModelResolver(home.models, online=True))
    if source and card.layout and pinned.env.name == env.name:
        env = pinned.described_env  # an imported checkpoint has no time limit of its own
    elif source and not card.layout and pinned.env != env.without_scenes():
        raise BadInput(
            f"{checkpoint.manifest.name} was trained with other env settings than {source} has. "
            "Leave out --experiment, or name the one that it came from.",
            field="env",
        )
    labeller = None
    if card.layout and card.reads_labels:
        is_named = bool(source) or any(key.startswith("labeller.") for key, _, _ in assignments)
        labeller = _named_labeller(checkpoint, card, pinned, is_named)
    elif card.labeller and labels:
        labeller = pinned.labeller_of(labels, card.labeller).for_using()
        if not source and all(key != "labeller.template" for key, _, _ in assignments):
            labeller = LabellerSpec.part_of(labeller, template=card.labeller.template)
        require_same_identity(checkpoint, card.labeller, labeller)
        if labeller.backend == "http":  # even if the evaluation exists, the wrong server is worth knowing of
            locations = checkpoint.manifest.locations | pinned.locations
            require_same_vectors(checkpoint, load_labelling(labeller, locations, experiment.execution))

    seed = checkpoint.manifest.settings.get("training_seed", 0)
    recipe = EvaluationRecipe(
        env=env,
        evaluation=EvaluationSettings.part_of(experiment.evaluation),
        player=card.player,
        training_seed=seed,
        labeller=labeller,
        notes_unseen_texts=labels is not None,
    )
    locations = (checkpoint.manifest.locations if not card.layout else {}) | pinned.locations
    step = Step(AssetPartition("evaluation", f"{card.player}/{seed}"), recipe, (_address(checkpoint, home),), locations)
    return _Planned(step, [checkpoint], experiment, pinned)


def _named_labeller(checkpoint: Artifact, card: PolicyCard, pinned: Pinned, is_named: bool) -> LabellerSpec:
    name = checkpoint.manifest.name
    if not is_named:
        raise BadInput(
            f"{name} reads hidden states, and doesn't say from what. Name the labeller that it was trained with, "
            "by --experiment or --set labeller.model=NAME.",
            field="labeller",
        )
    if (labeller := pinned.labeller.for_using()).width != card.label_width:
        raise BadInput(
            f"{name} reads hidden states {card.label_width} wide, and {labeller.model} gives {labeller.width}. "
            "Name the labeller that it was trained with.",
            field="labeller.model",
        )
    return labeller


def _own_labeller(checkpoint: Artifact, card: PolicyCard, overrides: Sequence[Assignment]) -> list[Assignment]:
    """The checkpoint's labeller, as the settings that would name it. Its template has no name, only text."""
    if card.labeller is None:
        return []
    settings = {key: value for key, value in card.labeller if key != "template"}
    backend = next((value for key, value, _ in reversed(overrides) if key == "labeller.backend"), settings["backend"])
    if backend != "http":  # a server's model needn't be on this machine
        settings = {key: checkpoint.manifest.locations.get(value, value) for key, value in settings.items()}
        settings |= {"width": None} if card.labeller.is_built_in else {}
        settings |= {"layer": -1} if backend == "vllm_server" else {}
    return [Assignment(f"labeller.{key}", value, Origin(checkpoint.path)) for key, value in settings.items()]


def _address(checkpoint: Artifact, home: Home) -> Address:
    manifest = checkpoint.manifest
    # Another build with the same fingerprint must not displace the evaluation of the one that is in use.
    in_use = home.store.find(manifest.asset, manifest.fingerprint)
    suffix = "" if in_use and in_use.manifest.digest == manifest.digest else f"-{manifest.digest}"
    return Address(AssetPartition(manifest.asset, manifest.partition), manifest.fingerprint + suffix)
