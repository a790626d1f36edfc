"""`craftline evaluate` and `craftline play` evaluate or film one checkpoint, outside any experiment's plan.

Each makes by hand the step that a plan would have, so an artifact that an experiment has built is reused.

A *step* builds one partition of an asset from the settings in its *recipe*, and its output is an *artifact*. The *home*
is the folder that holds the store of them. A *checkpoint* is an artifact with a trained policy, and its *card* says
which game and labeller that was trained with. The *labeller* is the model that reads a prompt about the game and gives
a vector, its *label*. *Live* labels are made as a policy plays. A *condition* is a change that a policy meets only in
evaluation, such as zeroed labels. A `Pinned` is an experiment with the names of its models and files resolved to their
content.
"""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import NamedTuple

from assets.build import ensure
from assets.experiment.assignments import CONDITIONS_KEY, Assignment, Origin
from assets.experiment.loading import assemble, read_overrides
from assets.games import GameCheck, games_played_by
from assets.main import recipes
from assets.pinning import Pinned
from assets.planner.plan import Address, AssetPartition, Step
from assets.registry import KINDS, MAIN_STUDY, POLICY_LOADERS
from assets.settings import Experiment
from assets.tracking import track_checkpoint, track_evaluation
from ops.envs.settings import EnvSettings
from ops.evaluation.settings import ConditionRecipe, EvaluationRecipe, VideoRecipe
from ops.llm.labels.identity import require_same_identity, require_same_vectors
from ops.llm.labels.labelling import load_labelling
from ops.llm.labels.settings import EMBEDDINGS_BACKEND, LabellerSpec
from ops.policies.arms import live_labels_of
from ops.policies.card import PolicyCard
from ops.settings import flatten
from pipeline.experiments import load_experiment
from resources import plugins
from resources.errors import BadInput
from resources.home.garbage import Claim
from resources.home.layout import Home
from resources.models.revisions import ModelResolver
from resources.store.artifact import Artifact
from resources.store.lineage import lineage

_ADJUSTABLE_SECTIONS = ("evaluation.", "labeller.", "execution.")  # the checkpoint fixes all other settings

# A checkpoint has these keys of `labeller` only as pinned content, which no setting can name.
_PROMPT_KEYS = ("template", "future", "captions", "play_template")


class _PlannedEvaluation(NamedTuple):
    """A `_PlannedEvaluation` is the step of one evaluation, with what it takes to build it."""

    step: Step
    inputs: list[Artifact]  # the checkpoint, or nothing for a player that has none
    experiment: Experiment  # for its name, its `execution` and its conditions
    pinned: Pinned | None = None  # the same with names pinned to content; None if the recipe was a stored one


def evaluate_checkpoint(
    path: Path, home: Home, overrides: Sequence[str], source: str | None = None, server_url: str | None = None
) -> list[Artifact]:
    """Publish an evaluation, and then one for each condition, and attach them to the checkpoint's MLflow run.

    The environment is the checkpoint's. So is the labeller, unless the experiment `source` or an override
    names one; then it must turn out to be the same.
    """
    checkpoint = Artifact.open(path, *POLICY_LOADERS)
    planned = _plan_from_checkpoint(checkpoint, home, overrides, source, server_url)
    experiment = planned.experiment
    under_conditions = [_plan_condition(name, planned, home) for name in experiment.evaluation.conditions]
    _require_same_games([each.step for each in (planned, *under_conditions)], planned.inputs, home, experiment)

    from resources.tracking.mlflow_tracker import Tracker  # slow to import, so it comes after the refusals

    tracker = Tracker(home)
    evaluations = []
    for step, inputs, *_ in (planned, *under_conditions):
        with _keep_from_gc(home, step, inputs):
            evaluation = ensure(step, home.store, experiment.execution, inputs=inputs).artifact
            run_id = track_checkpoint(tracker, home.store, experiment.name, checkpoint)
            track_evaluation(tracker, run_id, evaluation, planned_by=None)
        evaluations.append(evaluation)
    return evaluations


def film_checkpoint(
    path: Path, home: Home, overrides: Sequence[str], source: str | None, world: int, steps: int
) -> Artifact:
    """Store and return a video of one episode. `path` is a checkpoint, or an evaluation whose settings are reused."""
    artifact = Artifact.open(path, *POLICY_LOADERS, "evaluation")
    if artifact.manifest.asset == "evaluation":
        planned = _plan_from_evaluation(artifact, home, overrides, source)
    else:
        planned = _plan_from_checkpoint(artifact, home, overrides, source, server_url=None)

    evaluation = planned.step
    recipe = VideoRecipe.part_of(evaluation.recipe, world=world, steps=steps, notes_unseen_texts=False)
    video = Step(AssetPartition("video", evaluation.node.partition), recipe, evaluation.inputs, evaluation.locations)
    _require_same_games([video], planned.inputs, home, planned.experiment)
    with _keep_from_gc(home, video, planned.inputs):
        return ensure(video, home.store, planned.experiment.execution, inputs=planned.inputs).artifact


def _require_same_games(steps: Sequence[Step], inputs: Sequence[Artifact], home: Home, experiment: Experiment) -> None:
    """Check that a user's game still behaves as it did for the checkpoint's ancestors, and for what would be reused."""
    if not any(games_played_by(step) for step in steps):
        return
    ancestors = [ancestor.artifact for ancestor in lineage(home.store, inputs)]
    reused = [home.store.find(step.asset, step.fingerprint) for step in steps]
    stored = [artifact for artifact in (*ancestors, *reused) if artifact]
    check = GameCheck.of(steps, stored, experiment.execution)
    check()


def _keep_from_gc(home: Home, step: Step, inputs: Sequence[Artifact]) -> closing[Claim]:
    """Claim a step's output and inputs, so that `craftline gc` leaves them alone until the block ends."""
    input_keys = [(artifact.manifest.asset, artifact.manifest.fingerprint) for artifact in inputs]
    return closing(Claim(home, [(step.asset, step.fingerprint), *input_keys]))


def _plan_condition(condition: str, planned: _PlannedEvaluation, home: Home) -> _PlannedEvaluation:
    """Turn a plain evaluation into that of one of the experiment's conditions, and play any teacher's starts for it."""
    [checkpoint] = planned.inputs
    if KINDS[checkpoint.manifest.asset].study_name != MAIN_STUDY.name:
        problem = f"{checkpoint.manifest.name} is not from the main study, which alone has {CONDITIONS_KEY}."
        raise BadInput(f"{problem} Leave them out.", field=CONDITIONS_KEY)

    pinned = planned.pinned
    unchanged = planned.step.recipe
    assert pinned
    assert isinstance(unchanged, EvaluationRecipe)
    pinned_condition = pinned.condition(condition, unchanged.env, unchanged.labeller)
    recipe = ConditionRecipe.part_of(unchanged, condition=pinned_condition)
    node = AssetPartition("evaluation_condition", f"{recipe.player}/{condition}/{recipe.training_seed}")
    locations = {**planned.step.locations, **pinned.locations}

    inputs = list(planned.inputs)
    if pinned_condition.start.has_teacher:
        teacher = _teacher_behind(checkpoint, condition, home)
        starts_recipe = recipes.starts_in(pinned_condition.env, pinned, pinned_condition.start.teacher_steps)
        starts = Step(AssetPartition("starts", condition), starts_recipe, (_address_of(teacher, home),), locations)
        with _keep_from_gc(home, starts, [teacher]):
            inputs.append(ensure(starts, home.store, planned.experiment.execution, inputs=[teacher]).artifact)

    addresses = tuple(_address_of(artifact, home) for artifact in inputs)
    return planned._replace(step=Step(node, recipe, addresses, locations), inputs=inputs)


def _teacher_behind(checkpoint: Artifact, condition: str, home: Home) -> Artifact:
    """Return the PPO agent whose play a checkpoint learned from, which may be the checkpoint itself."""
    for ref, artifact in lineage(home.store, [checkpoint]):
        if ref.asset == "ppo_policy" and artifact:
            return artifact
    field = f"{CONDITIONS_KEY}.{condition}.start.teacher_steps"
    problem = f"{field} needs the PPO agent behind {checkpoint.manifest.name}, and {home.root} has none"
    raise BadInput(f"{problem}. Leave it out, or run the whole experiment.", field=field)


def _plan_from_evaluation(
    evaluation: Artifact, home: Home, overrides: Sequence[str], source: str | None
) -> _PlannedEvaluation:
    """Make again the step that built a stored evaluation. Only keys of `execution` may be overridden."""
    manifest = evaluation.manifest
    assignments = read_overrides(overrides)
    for key, _, origin in assignments:
        if not key.startswith("execution."):
            raise origin.refuse(f"{key} is fixed by the evaluation. Give its checkpoint instead.", key)

    inputs = []
    for ref in manifest.inputs:
        checkpoint = home.store.find_build(ref)
        if checkpoint is None:
            raise BadInput(f"The checkpoint behind {evaluation.path} is no longer in the store.", file=evaluation.path)
        inputs.append(checkpoint)
    home.require_writable()

    # `EvaluationRecipe.identity` adds "frames", which is no field.
    recipe = EvaluationRecipe(**{key: value for key, value in manifest.settings.items() if key != "frames"})
    addresses = tuple(_address_of(checkpoint, home) for checkpoint in inputs)
    step = Step(AssetPartition("evaluation", manifest.partition), recipe, addresses, manifest.locations)
    experiment = load_experiment(source, overrides, home=home.root) if source else assemble(assignments)
    return _PlannedEvaluation(step, inputs, experiment)


def _plan_from_checkpoint(
    checkpoint: Artifact, home: Home, overrides: Sequence[str], source: str | None, server_url: str | None
) -> _PlannedEvaluation:
    """Make the step that evaluates a checkpoint, with the settings of the experiment `source` if there is one."""
    card = PolicyCard.read(checkpoint)
    if card.env is None:
        raise BadInput(
            f"{checkpoint.manifest.name} takes {card.observation_size} values and has {card.action_count} actions, "
            "which fits no Craftax game. Use it through load_policy.",
            file=checkpoint.path,
        )
    if server_url:
        overrides = [*overrides, *_overrides_for_server(checkpoint, card, server_url)]
    assignments = _read_adjustable_overrides(overrides)
    if source:
        experiment = load_experiment(source, overrides, home=home.root)
    else:
        experiment = assemble([*_trained_labeller_assignments(checkpoint, card, assignments), *assignments])

    home.require_writable()
    pinned = Pinned(experiment, ModelResolver(home.models, online=True))
    env = _env_under_experiment(checkpoint, card, pinned, source) if source else card.env
    overridden_keys = [assignment.key for assignment in assignments]
    labeller: LabellerSpec | None
    if _is_imported(card) and card.reads_labels:
        is_named = bool(source) or any(key.startswith("labeller.") for key in overridden_keys)
        labeller = _labeller_for_imported(checkpoint, card, pinned, is_named=is_named)
    else:
        named_keys = _PROMPT_KEYS if source else [key.removeprefix("labeller.") for key in overridden_keys]
        labeller = _labeller_for_trained(checkpoint, card, pinned, named_keys)

    training_seed = checkpoint.manifest.settings.get("training_seed", 0)
    recipe = EvaluationRecipe(
        env=env,
        evaluation=recipes.evaluation_settings(pinned, has_labels=card.reads_labels),
        player=card.player,
        training_seed=training_seed,
        labeller=labeller,
        notes_unseen_texts=live_labels_of(card.player) is not None,
    )
    checkpoint_locations = {} if _is_imported(card) else checkpoint.manifest.locations
    node = AssetPartition("evaluation", f"{card.player}/{training_seed}")
    locations = checkpoint_locations | pinned.encoder_locations | pinned.locations
    step = Step(node, recipe, (_address_of(checkpoint, home),), locations)
    return _PlannedEvaluation(step, [checkpoint], experiment, pinned)


def _is_imported(card: PolicyCard) -> bool:
    return card.layout is not None  # only an imported network has a layout


def _overrides_for_server(checkpoint: Artifact, card: PolicyCard, server_url: str) -> list[str]:
    """Return the overrides that get labels from a server, or refuse a policy that has no use for one."""
    label_source = live_labels_of(card.player)
    reads_a_model = label_source.runs_model if label_source else card.reads_live_labels
    if not reads_a_model:
        problem = f"{checkpoint.manifest.name} reads no live labels of a model. Leave out the server."
        raise BadInput(problem, field="server-url")
    return ["labeller.backend=http", "labeller.layers=[]", f"execution.server_url={server_url}"]


def _read_adjustable_overrides(overrides: Sequence[str]) -> Sequence[Assignment]:
    """Parse overrides, and refuse any of a setting that the checkpoint fixes."""
    assignments = read_overrides(overrides)
    for key, _, origin in assignments:
        if not key.startswith(_ADJUSTABLE_SECTIONS):
            problem = f"{key} is fixed by the checkpoint. Set keys of evaluation, labeller or execution."
            raise origin.refuse(problem, key)
    return assignments


def _trained_labeller_assignments(
    checkpoint: Artifact, card: PolicyCard, overrides: Sequence[Assignment]
) -> list[Assignment]:
    """Return the settings that would name the checkpoint's labeller. Those of its prompts are left out."""
    if card.labeller is None:
        return []
    settings = flatten(card.labeller.model_dump(exclude=set(_PROMPT_KEYS)))

    backend = settings["backend"]
    for override in overrides:
        if override.key == "labeller.backend":
            backend = override.value

    if backend != "http":  # a server's model needn't be on this machine
        # A recipe names a user's files by their content, and settings name them by where they are.
        settings = {key: checkpoint.manifest.locations.get(value, value) for key, value in settings.items()}
        if plugins.is_pinned(backend):
            settings["backend"] = plugins.locate(backend, checkpoint.manifest.locations, "labeller.backend")
        if backend == EMBEDDINGS_BACKEND:  # pinning filled these in, and a user may not
            settings |= {"pooling": "auto", "chat": None}
        elif card.labeller.is_built_in:
            settings["width"] = None
        if backend == "vllm_server":
            settings["layer"] = -1
    return [Assignment(f"labeller.{key}", value, Origin(checkpoint.path)) for key, value in settings.items()]


def _env_under_experiment(checkpoint: Artifact, card: PolicyCard, pinned: Pinned, source: str) -> EnvSettings:
    """Return the game to play when the experiment `source` is given. It may not change a trained checkpoint's."""
    assert card.env
    if _is_imported(card):  # it has no time limit of its own
        return pinned.described_env if pinned.env.name == card.env.name else card.env
    if pinned.env != card.env.without_scenes():
        raise BadInput(
            f"{checkpoint.manifest.name} was trained with other env settings than {source} has. "
            "Leave out --experiment, or name the one that it came from.",
            field="env",
        )
    return card.env


def _labeller_for_imported(checkpoint: Artifact, card: PolicyCard, pinned: Pinned, *, is_named: bool) -> LabellerSpec:
    """Return the labeller that the user named, which an imported checkpoint can check only by its width."""
    name = checkpoint.manifest.name
    if not is_named:
        raise BadInput(
            f"{name} reads hidden states, and doesn't say from what. Name the labeller that it was trained with, "
            "by --experiment or --set labeller.model=NAME.",
            field="labeller",
        )
    labeller = pinned.labeller.for_using()
    if labeller.width != card.label_width:
        raise BadInput(
            f"{name} reads hidden states {card.label_width} wide, and {labeller.model} gives {labeller.width}. "
            "Name the labeller that it was trained with.",
            field="labeller.model",
        )
    return labeller


def _labeller_for_trained(
    checkpoint: Artifact, card: PolicyCard, pinned: Pinned, named_keys: Sequence[str]
) -> LabellerSpec | None:
    """Return the settings' labeller, and refuse it unless it is that of training. Return None if none is needed."""
    label_source = live_labels_of(card.player)
    if card.labeller is None or label_source is None:
        return None

    labeller = pinned.labeller_of(label_source, card.labeller).for_using()
    as_trained = {key: getattr(card.labeller, key) for key in _PROMPT_KEYS if key not in named_keys}
    labeller = LabellerSpec.part_of(labeller, **as_trained)
    require_same_identity(checkpoint, card.labeller, labeller)

    if labeller.backend == "http":  # even if the evaluation exists, the wrong server is worth knowing of
        locations = checkpoint.manifest.locations | pinned.locations
        require_same_vectors(checkpoint, load_labelling(labeller, locations, pinned.experiment.execution))
    return labeller


def _address_of(checkpoint: Artifact, home: Home) -> Address:
    """Return how a step names the checkpoint as its input."""
    manifest = checkpoint.manifest
    node = AssetPartition(manifest.asset, manifest.partition)
    in_use = home.store.find(manifest.asset, manifest.fingerprint)
    if in_use and in_use.manifest.digest == manifest.digest:
        return Address(node, manifest.fingerprint)
    # Another build with the same fingerprint must not displace the evaluation of the one that is in use.
    return Address(node, f"{manifest.fingerprint}-{manifest.digest}")
