"""The `evaluation_condition` asset: the fixed worlds, played with the labels, the prompt or the game changed."""

from dataclasses import replace

from ops.envs.environment import Environment
from ops.envs.loading import load_environment
from ops.evaluation.agents import ConstantFeed, Feed, GarbageFeed, LiveFeed, PolicyAgent
from ops.evaluation.evaluation import first_scenes, load_agent, play_all
from ops.evaluation.settings import ConditionRecipe
from ops.job import Job, Trial
from ops.llm.text.prompting import Past, prompt_texts
from ops.llm.text.template import load_template
from resources.errors import BadInput
from resources.plugins import Locations
from resources.store.manifest import Summary
from resources.store.tensors import WEIGHTS, read_tensors


def build(job: Job[ConditionRecipe]) -> Summary:
    _, agent = load_agent(job)
    env = _changed_env(job.recipe, job.locations, job.execution.device)
    if isinstance(agent, PolicyAgent) and agent.feed:
        agent = agent.with_feed(_changed_feed(job, agent.feed, env))
    results = play_all(job, env, agent)
    results.write(job.output)
    return results.measures()


def preflight(trial: Trial[ConditionRecipe]) -> None:
    for recipe in {(recipe.condition, recipe.labeller): recipe for recipe in trial.recipes}.values():
        env = _changed_env(recipe, trial.locations, trial.execution.device)
        if spec := recipe.labeller:
            seen = first_scenes(env).observations[:1]
            past = Past(seen[:0], *(seen[:0, 0].astype(kind) for kind in (int, float)))
            try:
                prompt_texts(
                    env, load_template(recipe.condition.template or spec.template, trial.locations), spec, seen, [past]
                )
            except BadInput as error:
                raise _refuse(recipe, "labeller.template", f"gives no prompt: {error.message[:-1]}") from error


def _changed_env(recipe: ConditionRecipe, locations: Locations, device: str) -> Environment:
    trained, env = (load_environment(own, locations, device) for own in (recipe.env, recipe.condition.env))
    before, after = (
        f"{own.spec.observation_size} values and {own.spec.action_count} actions" for own in (trained, env)
    )
    if before != after:
        raise _refuse(recipe, "env.name", f"has {after}, and the policies {before}. Choose a game of their shape")
    return env


def _changed_feed(job: Job[ConditionRecipe], feed: Feed, env: Environment) -> Feed:
    condition = job.recipe.condition
    if condition.labels == "zeroed":  # as the network sees it, after normalising
        return ConstantFeed(read_tensors(job.inputs[0], WEIGHTS)["label_mean"])
    feed = replace(
        feed, every=job.recipe.evaluation.max_steps if condition.labels == "stale" else condition.every or feed.every
    )
    if not isinstance(feed, LiveFeed):
        return feed
    labelling, is_garbage = feed.labelling, condition.labels == "garbage"
    is_reworded = is_garbage or condition.template or condition.env.without_scenes() != condition.env
    if is_reworded and labelling.spec.backend == "http" and not getattr(labelling.backend, "identity", None):
        raise _refuse(
            job.recipe, "labeller", "changes the prompt, and this server writes its own. Use `craftline serve`"
        )
    if is_garbage:
        return GarbageFeed(labelling, feed.every)
    if condition.template:
        labelling = replace(labelling, template=load_template(condition.template, job.locations))
    return replace(feed, env=env, labelling=labelling)


def _refuse(recipe: ConditionRecipe, key: str, problem: str) -> BadInput:
    field = f"evaluation.conditions.{recipe.condition.name}.{key}"
    return BadInput(f"{field} {problem}.", field=field)
