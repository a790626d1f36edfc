"""Trying out what a run will need, so that bad input is refused before the long work starts."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ops.envs.settings import EnvSettings
from ops.execution import ExecutionSettings
from ops.labels.labelling import load_labelling
from ops.labels.settings import LabellerSpec
from ops.plan.planner import Step
from ops.randomness import key_for
from ops.text.template import load_template
from resources.errors import BadInput, CraftlineError, one_line
from resources.plugins import Locations


def preflight(steps: Sequence[Step], execution: ExecutionSettings) -> None:
    """Load the environment, render a prompt and label it, as far as `steps` will. What is loaded is reused."""
    recipes, locations = [dict(step.recipe) for step in steps], steps[0].locations
    env = next((recipe["env"] for recipe in recipes if "env" in recipe), None)
    labellers = [recipe["labeller"] for recipe in recipes if recipe.get("labeller")]
    if execution.device == "cuda":
        from resources.devices import torch_device

        torch_device(execution.device)
    prompts = ["A first prompt."]
    if env:
        with _blaming("env.name", "fails on a first observation"):
            prompts = _try_environment(env, labellers[0].template if labellers else None, locations, execution)
    if spec := next((labeller for labeller in labellers if isinstance(labeller, LabellerSpec)), None):
        with _blaming("labeller.model", "fails on a first prompt"):
            load_labelling(spec, locations, execution).vectors(prompts)


def _try_environment(
    settings: EnvSettings, template: str | None, locations: Locations, execution: ExecutionSettings
) -> list[str]:
    """Returns the first scene's prompt, if there is a template."""
    from ops.envs.loading import load_environment
    from ops.envs.worlds import Worlds

    env = load_environment(settings, locations, execution.device)
    observations = Worlds(env, [key_for("preflight")]).observations
    env.spec.codec.pack(observations)
    return load_template(template, locations).render(env.describe(observations)) if template else []


@contextmanager
def _blaming(field: str, problem: str) -> Iterator[None]:
    try:
        yield
    except CraftlineError as error:
        raise BadInput(error.message, file=error.file, field=error.field or field) from error
    except Exception as error:
        raise BadInput(f"{field} {problem} ({one_line(error)}). Fix it, or choose another.", field=field) from error
