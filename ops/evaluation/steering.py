"""The `steering` asset asks one policy for each behaviour in turn, in every evaluation world, and notes what happens.

A *behaviour* is something that a policy can be asked to do, by one of its *wordings*. A *trial* is a few steps of one
world under one request. Each world is also played with nothing asked. All of a world's trials have the same start and
the same action noise, so they differ only by what was asked.

A wording reaches the policy as the `instruction` of the template that it plays with.
"""

import itertools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import polars as pl

from ops.envs.loading import LoadedEnvironment, load_environment
from ops.envs.worlds import JaxVectorEnv
from ops.evaluation.agents import LiveFeed, PolicyAgent
from ops.evaluation.episodes import Agent, EpisodeRow, Slots, Starts, play_worlds
from ops.evaluation.evaluation import first_scenes, load_env_and_agent
from ops.evaluation.settings import BEHAVIOURS_FIELD, STEERING, TRIALS, SteeringRecipe
from ops.evaluation.starts import load_starts, try_start
from ops.evaluation.trials import TRIAL_SCHEMA
from ops.job import Job, Trial
from ops.llm.labels.settings import LabellerSpec
from ops.llm.text.behaviours import Behaviour
from ops.llm.text.prompting import prompt_texts
from ops.llm.text.steps import Measures, PlayedSteps
from ops.llm.text.template import load_template
from ops.randomness import generator_for, key_for
from resources.errors import BadInput
from resources.plugins import Locations
from resources.store.manifest import Summary
from resources.store.tables import write_table


def build(job: Job[SteeringRecipe]) -> Summary:
    """Play every trial, going on from any that an interrupted job saved, and write what happened in each."""
    test = job.recipe.steering
    worlds = job.recipe.evaluation.episodes
    env = load_environment(job.recipe.env, job.locations, job.execution.device)
    _, agent = load_env_and_agent(job)
    assert isinstance(agent, PolicyAgent)
    measures = Measures(test.behaviours, env, job.locations, BEHAVIOURS_FIELD)
    starts = load_starts(job, env, test.start, STEERING)

    saved = job.checkpoints.load("trials")
    rows: list[EpisodeRow] = saved.notes["rows"] if saved else _play(job, env, agent, measures, starts)
    behaviours_done = len(rows) // worlds - 1  # the first rows are those with nothing asked
    with job.progress(len(test.behaviours), "behaviours", done=behaviours_done) as advance:
        for behaviour in test.behaviours[behaviours_done:]:
            wordings = deal_wordings(behaviour, worlds)
            if isinstance(agent.feed, LiveFeed):
                asked_agent = agent.with_feed(replace(agent.feed, instructions=dict(enumerate(wordings))))
                played = _play(job, env, asked_agent, measures, starts)
            else:
                played = rows[:worlds]  # it can't hear, so it would only play the same again
            rows += [row | {"asked": behaviour.name, "wording": wordings[row["world"]]} for row in played]
            if job.checkpoints.is_due():
                job.checkpoints.save("trials", {}, rows=rows)
            advance(1)

    table = pl.DataFrame(rows, schema=TRIAL_SCHEMA)
    write_table(job.output / TRIALS, table)
    asked = table.drop_nulls("asked")
    done_as_asked = asked.filter(pl.col("happened").list.contains(pl.col("asked")))
    return {"trials": len(table), "share_done_as_asked": len(done_as_asked) / len(asked)}


def deal_wordings(behaviour: Behaviour, worlds: int) -> list[str]:
    """Return the wording that asks for a behaviour in each world. All are used equally often, in a random order.

    More worlds add to the same first ones. Each behaviour has its own order, so that no two wordings always meet.
    """
    generator = generator_for(f"wordings of {behaviour.name}")
    wordings: list[str] = []
    while len(wordings) < worlds:
        wordings += [behaviour.wordings[number] for number in generator.permutation(len(behaviour.wordings))]
    return wordings[:worlds]


def _play(
    job: Job[SteeringRecipe], env: LoadedEnvironment, agent: PolicyAgent, measures: Measures, starts: Starts | None
) -> list[EpisodeRow]:
    """Play one trial in each world, and return their rows in the order of the worlds."""
    settings = job.recipe.evaluation.model_copy(update={"max_steps": job.recipe.steering.steps})
    episodes = play_worlds(env, _MeasuredAgent(agent, env, measures), settings, starts=starts)
    rows = [{column: episode.get(column) for column in TRIAL_SCHEMA} for episode in episodes]
    return sorted(rows, key=lambda row: row["world"])


class _MeasuredAgent(Agent):
    """A `_MeasuredAgent` plays as another agent does, and notes which behaviours happen in each episode."""

    def __init__(self, agent: PolicyAgent, env: LoadedEnvironment, measures: Measures) -> None:
        self.seed = agent.seed
        self.period = agent.period
        self._agent = agent
        self._env = env
        self._measures = measures
        self._has_happened: dict[int, np.ndarray] = defaultdict(lambda: np.zeros(len(measures.behaviours), bool))

    def act(self, slots: Slots) -> np.ndarray:
        return self._agent.act(slots)

    def observe(self, slots: Slots, before: np.ndarray, actions: np.ndarray) -> bool:
        playing = slots.playing
        steps = PlayedSteps(
            self._env, before[playing], actions[playing], slots.rewards[playing], slots.observations[playing]
        )
        for world, happens in zip(slots.worlds[playing].tolist(), self._measures.happenings(steps), strict=True):
            self._has_happened[world] |= happens
        return self._agent.observe(slots, before, actions)

    def extra_columns(self, slots: Slots, slot: int) -> EpisodeRow:
        has_happened = self._has_happened.pop(int(slots.worlds[slot]))
        return {
            "happened": [behaviour.name for behaviour in itertools.compress(self._measures.behaviours, has_happened)]
        }


def preflight(trial: Trial[SteeringRecipe]) -> None:
    """Refuse, before any work, a start or a measure that fails, and a template that would not pass on a request."""
    recipe = trial.recipes[0]
    test = recipe.steering
    env = load_environment(recipe.env, trial.locations, trial.execution.device)
    try_start(env, test.start, STEERING)

    measures = Measures(test.behaviours, env, trial.locations, BEHAVIOURS_FIELD)
    if measures.has_functions:
        measures.happenings(_first_step(env))

    labellers = [recipe.labeller for recipe in trial.recipes if recipe.labeller]
    if labellers:
        _require_distinct_prompts(env, labellers[0], test.behaviours, trial.locations)


def _first_step(env: LoadedEnvironment) -> PlayedSteps:
    world = JaxVectorEnv(env, [key_for("preflight")])
    before = world.observations
    actions = np.zeros(1, np.int32)
    stepped = world.step(actions)
    return PlayedSteps(env, before, actions, stepped.rewards, stepped.observations)


def _require_distinct_prompts(
    env: LoadedEnvironment, spec: LabellerSpec, behaviours: Sequence[Behaviour], locations: Locations
) -> None:
    field = spec.play_field
    template = load_template(spec.template_in_play, locations, field)
    scenes = first_scenes(env)

    prompts = set()
    for behaviour in behaviours:
        instructions = behaviour.wordings[:1]
        prompts.update(
            prompt_texts(env, template, spec, scenes.observations[:1], scenes.pasts[:1], instructions=instructions)
        )
    if len(prompts) == 1:
        problem = "gives the same prompt whatever is asked. Have it take `instruction`, and put that in the prompt"
        raise BadInput(f"{field} {problem}.", field=field)
