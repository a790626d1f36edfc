"""The main study's settings that can't work together."""

from collections.abc import Iterator

from assets.main.partitions import evaluated
from assets.settings import Experiment
from assets.spec import Clash
from ops.algorithms.online.settings import AWR, SCRATCH, open_start
from ops.envs.settings import GAMES, INSTRUCTION_GAMES, PIXEL_GAMES
from ops.policies.arms import ARMS, ORACLE, labels_of, live_labels_of
from ops.policies.card import PolicyCard
from resources import plugins


def with_own_scenes(experiment: Experiment) -> Iterator[Clash]:
    if experiment.env.describe:
        yield Clash(f"the {experiment.study} study has no env.describe. Leave it out.", ("env.describe", "study"))


def with_plain_ppo(experiment: Experiment) -> Iterator[Clash]:
    yield from with_own_scenes(experiment)
    for key, plain in (("memory", 0), ("bonus", "none"), ("checkpoint", None)):
        if getattr(experiment.ppo, key) != plain:
            yield Clash(
                f"the {experiment.study} study has no ppo.{key}. Set it to {'null' if plain is None else plain}.",
                (f"ppo.{key}", "study"),
            )


def main_clashes(experiment: Experiment) -> Iterator[Clash]:
    yield from _of_labels(experiment)
    yield from _of_player(experiment)
    if ORACLE.name in experiment.awr.arms and experiment.ppo.memory:
        problem = "awr.arms has oracle, which needs a teacher without memory. Leave it out, or set ppo.memory to 0."
        yield Clash(problem, ("awr.arms", "ppo.memory"))
    if experiment.online.arms:
        yield from _of_online(experiment)
    if (filmed := experiment.evaluation.video) not in ("auto", "none", *(players := evaluated(experiment))):
        problem = f"evaluation.video is {filmed!r}, but must be auto, none, or one of {', '.join(players)}."
        yield Clash(problem, ("evaluation.video",))


def _of_labels(experiment: Experiment) -> Iterator[Clash]:
    game, online = experiment.env.name, experiment.online
    if not experiment.dataset.labelled:
        if experiment.schedule.cron or experiment.schedule.sensor:
            problem = "a schedule re-labels, and dataset.labelled is off. Turn it on, or leave out the schedule."
            yield Clash(problem, ("dataset.labelled", "schedule.cron", "schedule.sensor"))
        for key, arms in (("awr.arms", experiment.awr.arms), ("online.arms", online.arms * (online.start == SCRATCH))):
            if arm := next((arm for arm in arms if labels_of(arm)), None):
                problem = f"{key} has {arm}, which needs labels. Leave it out, or turn dataset.labelled on."
                yield Clash(problem, (key, "dataset.labelled"))
    for key, arms in (("awr.arms", experiment.awr.arms), ("online.arms", online.arms)):
        if arm := next((arm for arm in arms if not ARMS[arm].is_possible(experiment.labeller)), None):
            problem = f"{key} has {arm}, which this back end can't make. Leave it out, or use transformers."
            yield Clash(problem, (key, "labeller.backend"))
    is_labelled = experiment.dataset.labelled or any(map(live_labels_of, online.arms))
    if game in PIXEL_GAMES and is_labelled and experiment.labeller.inputs != "image":
        yield Clash(
            f"{game} has only frames, and no symbolic state to turn into text. Set labeller.inputs to image, with a "
            "vision-language model, or turn dataset.labelled off.",
            ("labeller.inputs", "env.name"),
        )


def _of_player(experiment: Experiment) -> Iterator[Clash]:
    if not experiment.uses_language_model:
        return
    if (game := experiment.env.name) in PIXEL_GAMES:
        problem = f"the player reads text, and {game} has only frames. Set env.name to {GAMES[game].symbolic}."
        yield Clash(problem, ("env.name",))
    if experiment.player.backend == "openai" and not experiment.execution.player_url:
        problem = "player.backend is openai. Set execution.player_url to the endpoint, as in http://127.0.0.1:8000."
        yield Clash(problem, ("execution.player_url", "player.backend"))


def _of_online(experiment: Experiment) -> Iterator[Clash]:
    online, keys = experiment.online, ("online.arms", "online.start")
    if ORACLE.name in online.arms:
        yield Clash("online.arms has oracle, which is an offline arm. Move it to awr.arms.", keys)
    if experiment.env.name in INSTRUCTION_GAMES:
        problem = f"online.arms would see the goal in {experiment.env.name}, and need no wording. Use awr.arms."
        yield Clash(problem, ("online.arms", "env.name"))
    if online.start == SCRATCH:
        if "bc" in online.arms:
            yield Clash("online.arms has bc, which from scratch is baseline. Use that, or set online.start.", keys)
    elif online.start == AWR:
        if lacking := [arm for arm in online.arms if arm not in experiment.awr.arms]:
            yield Clash(
                f"online.arms has {lacking[0]}, with no offline policy to start from. Add it to awr.arms.", keys
            )
    else:
        card = PolicyCard.read(checkpoint := open_start(online.start))
        trained_on = checkpoint.manifest.locations.get(name := card.env.name if card.env else "", name)
        game = experiment.env.name
        if trained_on != game and not (plugins.is_reference(game) and plugins.pin(game, "env.name") == name):  # moved
            yield Clash(
                f"online.start was trained on {trained_on}, and env.name is {experiment.env.name}. "
                "Choose a checkpoint from the same environment.",
                ("online.start",),
            )
        if online.arms != (card.arm,):
            yield Clash(f"online.start is a policy of the arm {card.arm}. Set online.arms to [{card.arm}].", keys)
