"""The `evaluation_condition` asset plays the fixed worlds with the labels, prompt, game or start changed.

Such a change is a *condition*: policies meet it only in evaluation, which shows what they rely on. The evaluation
*worlds* are numbered starts of the game, and every policy plays the same ones, for one episode each.

A *label* is a vector that some policies read beside the observation. A *template* turns the *scene*, which is the
decoded observation, into a prompt, and the *labeller* is the model that turns the prompt into a label. A *feed*
supplies the labels during play. The *job* holds the inputs, the output folder and the *recipe*, which is the settings
that shape the output.
"""

from dataclasses import replace

from ops.envs.environment import Environment
from ops.envs.loading import LoadedEnvironment, load_environment
from ops.evaluation.agents import ConstantFeed, Feed, GarbageFeed, LiveFeed, PolicyAgent
from ops.evaluation.evaluation import blank_label, checkpoint_of, first_scenes, load_env_and_agent, play_all
from ops.evaluation.settings import ConditionRecipe, PinnedCondition
from ops.evaluation.starts import load_starts, try_start
from ops.job import Job, Trial
from ops.llm.labels.labelling import Labelling
from ops.llm.labels.settings import LabellerSpec
from ops.llm.text.prompting import prompt_texts
from ops.llm.text.template import load_template
from resources.errors import BadInput
from resources.plugins import Locations
from resources.store.manifest import Summary


def build(job: Job[ConditionRecipe]) -> Summary:
    """Play every evaluation world under the recipe's condition, and write the episodes."""
    _, agent = load_env_and_agent(job)  # which checks the labeller as it was in training
    env = _load_changed_env(job.recipe, job.locations, job.execution.device)
    if isinstance(agent, PolicyAgent) and agent.feed:
        agent = agent.with_feed(_changed_feed(job, agent.feed, env))

    starts = load_starts(job, env, job.recipe.condition.start, _section_of(job.recipe))
    results = play_all(job, env, agent, starts=starts)
    results.write(job.output)
    return results.manifest_summary()


def preflight(trial: Trial[ConditionRecipe]) -> None:
    """Refuse, before any work, a condition whose game has another shape, or whose start or template fails."""
    distinct_recipes = {(recipe.condition, recipe.labeller): recipe for recipe in trial.recipes}
    for recipe in distinct_recipes.values():
        env = _load_changed_env(recipe, trial.locations, trial.execution.device)
        try_start(env, recipe.condition.start, _section_of(recipe))
        if recipe.labeller:
            _require_a_prompt(recipe, recipe.labeller, env, trial.locations)


def _require_a_prompt(recipe: ConditionRecipe, spec: LabellerSpec, env: Environment, locations: Locations) -> None:
    scenes = first_scenes(env)
    try:
        template = load_template(recipe.condition.template or spec.template_in_play, locations)
        prompt_texts(env, template, spec, scenes.observations[:1], scenes.pasts[:1])
    except BadInput as error:
        without_full_stop = error.message[:-1]
        raise _refusal(recipe, "labeller.template", f"gives no prompt: {without_full_stop}") from error


def _load_changed_env(recipe: ConditionRecipe, locations: Locations, device: str) -> LoadedEnvironment:
    """Load the condition's game, and refuse it unless its observations and actions fit the trained policies."""
    trained_env = load_environment(recipe.env, locations, device)
    changed_env = load_environment(recipe.condition.env, locations, device)
    trained_shape = _shape_in_words(trained_env)
    changed_shape = _shape_in_words(changed_env)
    if changed_shape != trained_shape:
        problem = f"has {changed_shape}, and the policies {trained_shape}. Choose a game of their shape"
        raise _refusal(recipe, "env.name", problem)
    return changed_env


def _shape_in_words(env: Environment) -> str:
    return f"{env.spec.observation_size} values and {env.spec.action_count} actions"


def _changed_feed(job: Job[ConditionRecipe], feed: Feed, env: Environment) -> Feed:
    """Turn the feed that the policy was trained with into the condition's. `env` is the condition's game."""
    condition = job.recipe.condition
    if condition.labels == "zeroed":
        checkpoint = checkpoint_of(job)
        assert checkpoint
        return ConstantFeed(blank_label(checkpoint))

    if condition.labels == "stale":  # the first label is held for the whole episode
        feed = replace(feed, every=job.recipe.evaluation.max_steps)
    elif condition.every:
        feed = replace(feed, every=condition.every)
    if not isinstance(feed, LiveFeed):  # shuffled labels come from no prompt
        return feed

    labelling = feed.labelling
    if _changes_the_prompt(condition) and _server_writes_the_prompt(labelling):
        problem = "changes the prompt, and this server writes its own. Use `craftline serve`"
        raise _refusal(job.recipe, "labeller", problem)
    if condition.labels == "garbage":
        return GarbageFeed(labelling, feed.every)
    if condition.template:
        labelling = replace(labelling, template=load_template(condition.template, job.locations))
    return replace(feed, env=env, labelling=labelling)


def _changes_the_prompt(condition: PinnedCondition) -> bool:
    sets_how_scenes_are_described = condition.env.without_scenes() != condition.env
    return condition.labels == "garbage" or bool(condition.template) or sets_how_scenes_are_described


def _server_writes_the_prompt(labelling: Labelling) -> bool:
    """Tell whether labels come from a server that is not Craftline's own, which would state its identity."""
    return labelling.spec.backend == "http" and not getattr(labelling.backend, "identity", None)


def _section_of(recipe: ConditionRecipe) -> str:
    return f"evaluation.conditions.{recipe.condition.name}"


def _refusal(recipe: ConditionRecipe, key: str, problem: str) -> BadInput:
    """Return the error that blames one key of the recipe's condition."""
    field = f"{_section_of(recipe)}.{key}"
    return BadInput(f"{field} {problem}.", field=field)
