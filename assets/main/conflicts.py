"""Settings from different sections that can't work together. They are refused as the file is loaded."""

from collections.abc import Iterator
from typing import NamedTuple

from assets.main.partitions import evaluated, player_of, preference_policies
from assets.settings import Experiment
from ops.algorithms.online.settings import AWR, SCRATCH
from ops.algorithms.online.starting import open_start
from ops.envs.families import DESCRIBED_ATARI, has_descriptions, usual_time_limit
from ops.envs.settings import CLASSIC, FORAGE, FULL, GAMES, OBSERVATION_SIZES, PIXEL_GAMES, is_jax
from ops.policies.arms import ARMS, labels_of, live_labels_of
from ops.policies.card import PolicyCard
from ops.settings import nearest
from ops.studies.clip.settings import CLIP
from ops.studies.preferences.settings import ON_TRUE_REWARD, PREFERENCES
from ops.studies.skills.library import read_library


class Clash(NamedTuple):
    problem: str
    keys: tuple[str, ...]  # the one to change, then the others that play a part


def clashes(experiment: Experiment) -> Iterator[Clash]:
    if not is_jax(game := experiment.env.name) and (
        experiment.study in ("main", "skills") or "craftax" in game.lower()
    ):
        guess = nearest(game, PIXEL_GAMES if "pix" in game.lower() else (*OBSERVATION_SIZES, FORAGE))
        choices = f"a Craftax game, {FORAGE}, or your own as module:factory"
        problem = f"env.name is {game!r}, but must be {choices}. Did you mean {guess}?"
        yield Clash(problem, ("env.name", "study"))
    if experiment.study == CLIP:
        yield from _of_clip(experiment)
    if methods := {player_of(partition) for partition in preference_policies(experiment)}:
        yield from _of_preferences(experiment, methods)
    if experiment.uses_skills:
        yield from _of_skills(experiment)
    if experiment.study == "main":
        yield from _of_main(experiment)
    elif experiment.schedule.cron or experiment.schedule.sensor:
        problem = f"a schedule re-labels, and the {experiment.study} study has no labels. Leave out the schedule."
        yield Clash(problem, ("schedule.cron", "schedule.sensor", "study"))


def _of_skills(experiment: Experiment) -> Iterator[Clash]:
    skills, ppo = experiment.skills, experiment.ppo
    if (game := experiment.env.name) not in OBSERVATION_SIZES:
        problem = f"skills read Craftax's symbolic state, which {game} lacks. Set env.name to {CLASSIC} or {FULL}."
        yield Clash(problem, ("env.name", "study", "dataset.played_by"))
    if ppo.memory:
        yield Clash("a skill's experts have no memory. Set ppo.memory to 0.", ("ppo.memory",))
    for key in ("steps_per_skill", *["trial_steps"] * bool(skills.proposals)):
        if getattr(skills, key) < ppo.steps_per_update:
            problem = f"skills.{key} must be at least ppo.num_envs × ppo.rollout_steps, {ppo.steps_per_update}."
            yield Clash(problem, (f"skills.{key}", "ppo.num_envs", "ppo.rollout_steps"))
    if not read_library(skills.modules) and not skills.proposals:
        problem = "there are no skills to learn. Set skills.modules, such as to classic, or skills.proposals."
        yield Clash(problem, ("skills.modules", "skills.proposals", "study", "dataset.played_by"))


def _of_clip(experiment: Experiment) -> Iterator[Clash]:
    if experiment.clip.target == "text" and not has_descriptions(game := experiment.env.name):
        yield Clash(
            f"{game} has no descriptions to align to. Set clip.target to image. Those that have are MiniGrid's, "
            f"Craftax's, {', '.join(DESCRIBED_ATARI)}.",
            ("clip.target", "env.name"),
        )
    yield from _of_plain_ppo(experiment)


def _of_preferences(experiment: Experiment, methods: set[str]) -> Iterator[Clash]:
    settings, env = experiment.preferences, experiment.env
    if experiment.study == PREFERENCES:
        yield from _of_plain_ppo(experiment)
    if env.name in PIXEL_GAMES:
        problem = f"a reward is learned from vectors, and {env.name} has frames. Use {GAMES[env.name].symbolic}."
        yield Clash(problem, ("env.name", "returns.reward"))
    if methods <= set(ON_TRUE_REWARD):
        return
    if settings.segment_steps > (limit := env.time_limit or usual_time_limit(env.name) or settings.segment_steps):
        problem = f"preferences.segment_steps is longer than an episode, which has {limit} steps. Lower it."
        yield Clash(problem, ("preferences.segment_steps", "env.time_limit", "env.name"))
    totals = list(settings.rounds(experiment.ppo).values())
    if max(totals, default=0) < settings.budget:
        keys = ("budget", "pairs", "last_pairs", "pieces", "schedule", "round_steps", "pretraining_steps")
        yield Clash(
            f"preferences.budget is {settings.budget}, but the {len(totals)} rounds that fit in ppo.total_steps ask "
            f"for {max(totals, default=0)} pairs. Lower it, or have more rounds or more pairs in each.",
            (*(f"preferences.{key}" for key in keys), "ppo.total_steps"),
        )
    if settings.teacher == "model" and settings.model.inputs == "text" and not has_descriptions(env.name):
        problem = f"{env.name} has no descriptions. Set preferences.model.inputs to image, with a vision model."
        yield Clash(problem, ("preferences.model.inputs", "preferences.teacher", "env.name"))


def _of_plain_ppo(experiment: Experiment) -> Iterator[Clash]:
    for key, plain in (("memory", 0), ("bonus", "none")):
        if getattr(experiment.ppo, key) != plain:
            yield Clash(f"the {experiment.study} study has no ppo.{key}. Set it to {plain}.", (f"ppo.{key}", "study"))


def _of_main(experiment: Experiment) -> Iterator[Clash]:
    yield from _of_labels(experiment)
    yield from _of_player(experiment)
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
    if not experiment.uses_player:
        return
    if (game := experiment.env.name) in PIXEL_GAMES:
        problem = f"the player reads text, and {game} has only frames. Set env.name to {GAMES[game].symbolic}."
        yield Clash(problem, ("env.name",))
    if experiment.player.backend == "openai" and not experiment.execution.player_url:
        problem = "player.backend is openai. Set execution.player_url to the endpoint, as in http://127.0.0.1:8000."
        yield Clash(problem, ("execution.player_url", "player.backend"))


def _of_online(experiment: Experiment) -> Iterator[Clash]:
    online, keys = experiment.online, ("online.arms", "online.start")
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
        if trained_on != experiment.env.name:
            yield Clash(
                f"online.start was trained on {trained_on}, and env.name is {experiment.env.name}. "
                "Choose a checkpoint from the same environment.",
                ("online.start",),
            )
        if online.arms != (card.arm,):
            yield Clash(f"online.start is a policy of the arm {card.arm}. Set online.arms to [{card.arm}].", keys)
