"""These functions find the main study's settings that can't work together. Other studies use the first two.

Each yields a `Clash`, which has a message and the keys at fault, and loading the experiment refuses the first. The main
study asks whether an agent gains from *labels*, the vectors that a model, the *labeller*, gives for the game's scenes.
An *arm* is one of the agents compared: `awr.arms` learn offline, and `online.arms` by PPO. The arm `oracle` is given
the action probabilities of the *teacher*, the PPO agent that plays the dataset. The section `player` is about a
language model that chooses actions itself.
"""

from collections.abc import Iterator

from assets.main.partitions import evaluated_policies, online_arms_from_scratch
from assets.settings import Experiment
from assets.spec import Clash
from ops.algorithms.online.settings import AWR, SCRATCH, open_start
from ops.envs.settings import CRAFTAX_GAMES, INSTRUCTION_GAMES, PIXEL_GAMES, symbolic_game_of
from ops.evaluation.settings import BEHAVIOURS_FIELD, STEERING, Start
from ops.policies.arms import ARMS, ORACLE, labels_of, live_labels_of
from ops.policies.card import PolicyCard
from ops.policies.settings import CRAFTAX_ENCODER, NO_ENCODER
from resources import plugins


def describe_clashes(experiment: Experiment) -> Iterator[Clash]:
    """Yield a clash if `env.describe` is set, for a study that uses only the game's own descriptions of scenes."""
    if experiment.env.describe:
        yield Clash(f"the {experiment.study} study has no env.describe. Leave it out.", ("env.describe", "study"))


def plain_ppo_clashes(experiment: Experiment) -> Iterator[Clash]:
    """Yield the clashes of a study that takes no `env.describe`, and whose PPO is plain and trained here."""
    yield from describe_clashes(experiment)
    for key, plain_value in (("encoder", NO_ENCODER), ("memory", 0), ("bonus", "none"), ("checkpoint", None)):
        if getattr(experiment.ppo, key) != plain_value:
            in_yaml = "null" if plain_value is None else plain_value
            problem = f"the {experiment.study} study has no ppo.{key}. Set it to {in_yaml}."
            yield Clash(problem, (f"ppo.{key}", "study"))


def main_clashes(experiment: Experiment) -> Iterator[Clash]:
    """Yield all the clashes of the main study. The first is the one that the user is told."""
    if not experiment.dataset.labelled:
        yield from _unlabelled_dataset_clashes(experiment)
    yield from _labeller_clashes(experiment)
    yield from _hindsight_clashes(experiment)
    yield from _steering_clashes(experiment)
    yield from _encoder_clashes(experiment)

    if experiment.uses_language_model:
        yield from _player_clashes(experiment)

    if ORACLE.name in experiment.awr.arms and experiment.ppo.memory:
        problem = "awr.arms has oracle, which needs a teacher without memory. Leave it out, or set ppo.memory to 0."
        yield Clash(problem, ("awr.arms", "ppo.memory"))

    if experiment.online.arms:
        yield from _online_clashes(experiment)

    video = experiment.evaluation.video
    policies = evaluated_policies(experiment)
    if video not in ("auto", "none", *policies):
        problem = f"evaluation.video is {video!r}, but must be auto, none, or one of {', '.join(policies)}."
        yield Clash(problem, ("evaluation.video",))


def _unlabelled_dataset_clashes(experiment: Experiment) -> Iterator[Clash]:
    if experiment.schedule.cron or experiment.schedule.sensor:
        problem = "a schedule re-labels, and dataset.labelled is off. Turn it on, or leave out the schedule."
        yield Clash(problem, ("dataset.labelled", "schedule.cron", "schedule.sensor"))

    for key, arms in (("awr.arms", experiment.awr.arms), ("online.arms", online_arms_from_scratch(experiment))):
        labelled_arms = [arm for arm in arms if labels_of(arm)]
        if labelled_arms:
            problem = f"{key} has {labelled_arms[0]}, which needs labels. Leave it out, or turn dataset.labelled on."
            yield Clash(problem, (key, "dataset.labelled"))


def _labeller_clashes(experiment: Experiment) -> Iterator[Clash]:
    for key, arms in (("awr.arms", experiment.awr.arms), ("online.arms", experiment.online.arms)):
        impossible = [arm for arm in arms if not ARMS[arm].is_possible(experiment.labeller)]
        if impossible:
            problem = f"{key} has {impossible[0]}, which this back end can't make. Leave it out, or use transformers."
            yield Clash(problem, (key, "labeller.backend"))

    game = experiment.env.name
    makes_labels = experiment.dataset.labelled or any(live_labels_of(arm) for arm in experiment.online.arms)
    if game in PIXEL_GAMES and makes_labels and experiment.labeller.inputs != "image":
        yield Clash(
            f"{game} has only frames, and no symbolic state to turn into text. Set labeller.inputs to image, with a "
            "vision-language model, or turn dataset.labelled off.",
            ("labeller.inputs", "env.name"),
        )


def _hindsight_clashes(experiment: Experiment) -> Iterator[Clash]:
    labeller = experiment.labeller
    if labeller.future and not labeller.play_template and _has_arms_with_labels(experiment):
        yield Clash(
            "labeller.future is set, and a policy in play can never get the future. Set labeller.play_template to a "
            "template that is written without it.",
            ("labeller.play_template", "labeller.future"),
        )

    if labeller.has_writer and experiment.dataset.keep_labels:
        problem = "dataset.keep_labels takes labels from an import, and labeller.writer makes new ones. Leave one out."
        yield Clash(problem, ("dataset.keep_labels", "labeller.writer.model"))


def _has_arms_with_labels(experiment: Experiment) -> bool:
    return any(labels_of(arm) for arm in (*experiment.awr.arms, *experiment.online.arms))


def _steering_clashes(experiment: Experiment) -> Iterator[Clash]:
    steering = experiment.steering
    if steering.behaviours:
        yield from _start_clashes(STEERING, steering.start, experiment.env.name)
        if not _has_arms_with_labels(experiment):
            problem = "steering.behaviours are asked for in words, and no arm reads any. Add real to awr.arms."
            yield Clash(problem, ("awr.arms", BEHAVIOURS_FIELD))
        if experiment.online.arms and experiment.online.start == SCRATCH:
            problem = "online arms are asked nothing as they learn, so from scratch none could be steered."
            yield Clash(f"{problem} Set online.start to awr.", ("online.start", BEHAVIOURS_FIELD))
        if STEERING in experiment.evaluation.conditions:
            problem = "a condition can't be named steering beside the test of steering. Give it another name."
            yield Clash(problem, ("evaluation.conditions", BEHAVIOURS_FIELD))

    for name, condition in experiment.evaluation.conditions.items():
        game = condition.env.name or experiment.env.name
        yield from _start_clashes(f"evaluation.conditions.{name}", condition.start, game)


def _start_clashes(section: str, start: Start, game: str) -> Iterator[Clash]:
    if start.edits and game not in (*CRAFTAX_GAMES, *INSTRUCTION_GAMES):
        key = f"{section}.start.edits"
        yield Clash(f"{key} knows the names in Craftax only, and the game is {game}. Set it to [].", (key, "env.name"))


def _encoder_clashes(experiment: Experiment) -> Iterator[Clash]:
    game = experiment.env.name
    for key, encoder in (("ppo.encoder", experiment.ppo.encoder), ("awr.encoder", experiment.awr.encoder)):
        if encoder == CRAFTAX_ENCODER and not symbolic_game_of(game):
            problem = f"{key} is craftax, which needs Craftax's symbolic state, and {game} lacks it. Set it to none."
            yield Clash(problem, (key, "env.name"))


def _player_clashes(experiment: Experiment) -> Iterator[Clash]:
    game = experiment.env.name
    if game in PIXEL_GAMES:
        problem = f"the player reads text, and {game} has only frames. Set env.name to {CRAFTAX_GAMES[game].symbolic}."
        yield Clash(problem, ("env.name",))

    if experiment.player.backend == "openai" and not experiment.execution.player_url:
        problem = "player.backend is openai. Set execution.player_url to the endpoint, as in http://127.0.0.1:8000."
        yield Clash(problem, ("execution.player_url", "player.backend"))


def _online_clashes(experiment: Experiment) -> Iterator[Clash]:
    online = experiment.online
    keys = ("online.arms", "online.start")
    if ORACLE.name in online.arms:
        yield Clash("online.arms has oracle, which is an offline arm. Move it to awr.arms.", keys)

    if experiment.env.name in INSTRUCTION_GAMES:
        problem = f"online.arms would see the goal in {experiment.env.name}, and need no wording. Use awr.arms."
        yield Clash(problem, ("online.arms", "env.name"))

    if online.start == SCRATCH:
        if "bc" in online.arms:
            yield Clash("online.arms has bc, which from scratch is baseline. Use that, or set online.start.", keys)
    elif online.start == AWR:
        only_online = [arm for arm in online.arms if arm not in experiment.awr.arms]
        if only_online:
            problem = f"online.arms has {only_online[0]}, with no offline policy to start from. Add it to awr.arms."
            yield Clash(problem, keys)
    else:
        yield from _start_checkpoint_clashes(experiment)


def _start_checkpoint_clashes(experiment: Experiment) -> Iterator[Clash]:
    """Yield a clash if the checkpoint in `online.start` is of another game or another arm."""
    checkpoint = open_start(experiment.online.start)
    card = PolicyCard.read(checkpoint)

    game = experiment.env.name
    pinned_game = card.env.name if card.env else ""
    trained_on = checkpoint.manifest.locations.get(pinned_game, pinned_game)
    # A user's game that has only been moved is still the same game.
    is_same_game = trained_on == game or (plugins.is_reference(game) and plugins.pin(game, "env.name") == pinned_game)
    if not is_same_game:
        yield Clash(
            f"online.start was trained on {trained_on}, and env.name is {game}. "
            "Choose a checkpoint from the same environment.",
            ("online.start",),
        )

    if experiment.online.arms != (card.arm,):
        problem = f"online.start is a policy of the arm {card.arm}. Set online.arms to [{card.arm}]."
        yield Clash(problem, ("online.arms", "online.start"))
