"""From what the agent sees to what the model reads. Datasets, evaluation and the server all come through here."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from ops.envs.environment import Environment
from ops.llm.text.settings import PromptSettings
from ops.llm.text.template import Template
from resources.errors import BadInput
from resources.store.artifact import Artifact


class Past(NamedTuple):
    """An episode's last few steps, oldest first: what was seen, what was done, and what it paid."""

    observations: np.ndarray
    actions: np.ndarray
    rewards: np.ndarray


@dataclass(frozen=True)
class EarlierStep:
    """An entry of a template's `history`."""

    ago: int
    scene: Any
    action: str
    reward: float


class _EmptyScene:
    """The scene of a labeller that reads only frames."""

    text = brief = ""

    def __str__(self) -> str:
        return ""


def prompt_texts(
    env: Environment, template: Template, settings: PromptSettings, observations: np.ndarray, pasts: Sequence[Past] = ()
) -> list[str]:
    """One text for each row of `observations`. `pasts` is needed where `settings.history` is set."""

    def scenes_of(rows: np.ndarray) -> Sequence[Any]:
        return [_EmptyScene()] * len(rows) if settings.inputs == "image" or not len(rows) else env.describe(rows)

    if not settings.history:
        return template.render(scenes_of(observations))
    earlier = iter(scenes_of(np.concatenate([past.observations for past in pasts])))
    names = env.spec.names_of_actions
    histories = [
        [
            EarlierStep(len(actions) - n, next(earlier), names[action], round(reward, 4))
            for n, (action, reward) in enumerate(zip(actions.tolist(), rewards.tolist(), strict=True))
        ]
        for _, actions, rewards in pasts
    ]
    return template.render(scenes_of(observations), histories)


def reworded(source: Artifact) -> BadInput:
    return BadInput(
        f"A scene no longer gets the prompt that it has in {source.manifest.name}: a canary's text differs. Something "
        "that the template or the game's `describe` reads has changed. Restore it, or write every prompt again, with "
        "`craftline run --rebuild prompts`.",
        file=source.path,
        field="labeller.template",
    )
