"""`prompt_texts` turns what the agent sees into what the model reads, for datasets, evaluation and the server alike.

The game describes each observation as a *scene*, a text or an object with named parts, and a *template* turns that into
the prompt. The model that reads it is the *labeller*. A *canary* is a stored prompt that is written again later, to
check that nothing has changed.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ops.envs.environment import Environment
from ops.llm.text.settings import PromptSettings
from ops.llm.text.template import Template, TemplateInput
from resources.errors import BadInput
from resources.store.artifact import Artifact


class Past(NamedTuple):
    """A `Past` is an episode's last few steps, oldest first: what was seen, what was done, and what it paid."""

    observations: np.ndarray  # (steps, observation_size)
    actions: np.ndarray  # (steps,)
    rewards: np.ndarray  # (steps,)


@dataclass(frozen=True)
class EarlierStep:
    """An `EarlierStep` is one entry of the `history` that a template gets."""

    ago: int  # 1 for the step just before the present one
    scene: Any
    action: str
    reward: float


class _EmptyScene:
    """An `_EmptyScene` is what a template gets as `scene` when the labeller reads only frames."""

    text = ""
    brief = ""

    def __str__(self) -> str:
        return ""


def prompt_texts(
    env: Environment,
    template: Template,
    settings: PromptSettings,
    observations: np.ndarray,
    pasts: Sequence[Past] = (),
    *,
    futures: Sequence[Sequence[Any]] = (),
    instructions: Sequence[str] = (),
) -> list[str]:
    """Write a prompt for each of N observations. With `settings.history`, `pasts` must have an entry for each.

    `futures` and `instructions` have one for each too, or none at all.
    """
    count = len(observations)
    scenes = _scenes_of(env, settings, observations)
    absent: Sequence[Any] = [None] * count
    histories = _histories_of(env, settings, pasts) if settings.history else absent
    inputs = zip(scenes, histories, futures or absent, instructions or [""] * count, strict=True)
    return template.render([TemplateInput(*fields) for fields in inputs])


def _scenes_of(env: Environment, settings: PromptSettings, observations: np.ndarray) -> Sequence[Any]:
    if len(observations) == 0:
        return []
    if settings.inputs == "image":
        return [_EmptyScene()] * len(observations)
    return env.describe(observations)


def _histories_of(env: Environment, settings: PromptSettings, pasts: Sequence[Past]) -> list[list[EarlierStep]]:
    """Turn each past into a template's `history`. All their observations are described in one call, which is faster."""
    all_observations = np.concatenate([past.observations for past in pasts])
    scenes = iter(_scenes_of(env, settings, all_observations))
    action_names = env.spec.names_of_actions

    histories = []
    for _, actions, rewards in pasts:
        history = []
        for position, (action, reward) in enumerate(zip(actions.tolist(), rewards.tolist(), strict=True)):
            ago = len(actions) - position
            history.append(EarlierStep(ago, next(scenes), action_names[action], round(reward, 4)))
        histories.append(history)
    return histories


def prompt_changed_error(source: Artifact) -> BadInput:
    """Make the error for a scene whose prompt is no longer the one that is stored in `source`."""
    return BadInput(
        f"A scene no longer gets the prompt that it has in {source.manifest.name}: a canary's text differs. Something "
        "that the template or the game's `describe` reads has changed. Restore it, or write every prompt again, with "
        "`craftline run --rebuild prompts`.",
        file=source.path,
        field="labeller.template",
    )
