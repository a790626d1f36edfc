"""A policy's value and action probabilities on chosen states: as they are, and with an edit in each of its inputs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from ops.data.viewer.sketch import sketch
from ops.display.pages import picture_uri, render_page
from ops.envs.craftax.editing import edited
from ops.envs.craftax.layout import layout_of
from ops.envs.settings import INSTRUCTION_GAMES, OBSERVATION_SIZES
from ops.llm.text.prompting import Past
from ops.policies.card import PolicyCard
from ops.policies.policy import Policy
from ops.policies.trained_labeller import TrainedLabeller
from resources.errors import BadInput

AS_IT_IS = "as it is"


class State(NamedTuple):
    name: str
    observation: np.ndarray  # (size,)
    past: Past | None = None
    frame: np.ndarray | None = None  # the game's own


def symbolic_game(card: PolicyCard) -> str | None:
    name = card.env.name if card.env else ""
    return game if (game := INSTRUCTION_GAMES.get(name, name)) in OBSERVATION_SIZES else None


def edit_all(states: Sequence[State], edits: Sequence[str], card: PolicyCard) -> list[np.ndarray | None]:
    if not edits:
        return [None] * len(states)
    if (game := symbolic_game(card)) is None:
        raise BadInput("--edit knows the names in Craftax's symbolic games only. Leave it out.", field="edit")
    if card.labeller and card.labeller.reads_images:
        raise BadInput("--edit can't draw the game's own frame for this labeller to read. Leave it out.", field="edit")
    return [edited(state.observation, edits, layout_of(game)) for state in states]


def examine(
    policy: Policy, labeller: TrainedLabeller | None, state: State, changed: np.ndarray | None, actions: Sequence[str]
) -> dict[str, Any]:
    """Each label is made for its own state, and not held from an earlier step."""
    seen = [state.observation, *([] if changed is None else [changed])]
    prompts = [labeller.prompt(own, state.past) if labeller else None for own in seen]
    labels = [labeller.label(own, state.past, state.frame) if labeller else None for own in seen]
    # Which of those the observation is taken from, and which the label.
    cases = {AS_IT_IS: (0, 0)}
    if changed is not None:
        cases |= {"observation": (1, 0), "prompt": (0, 1), "both": (1, 1)} if labeller else {"observation": (1, 0)}

    def reading(observation: np.ndarray, label: np.ndarray | None) -> dict[str, Any]:
        earlier = list(state.past.observations) if state.past and policy.card.memory else []
        steps, given = np.array([*earlier, observation]), None if label is None else label[None]
        return {
            "value": None if policy.card.layout else float(policy.values(steps, given)[-1]),
            "probabilities": dict(zip(actions, policy.probabilities(steps, given)[-1].tolist(), strict=True)),
        }

    readings = {case: reading(seen[own], labels[read]) for case, (own, read) in cases.items()}
    before = readings[AS_IT_IS]["probabilities"]
    for own in readings.values():
        own["moved"] = sum(abs(chance - before[action]) for action, chance in own["probabilities"].items()) / 2
    return {
        "state": state.name,
        "prompt": prompts[0],
        "edited_prompt": next(iter(prompts[1:]), None),
        "cases": readings,
    }


def frames_of(state: State, changed: np.ndarray | None, card: PolicyCard) -> list[np.ndarray]:
    """Beside an edited state, both are drawn from the observation, so that they differ in the edit alone."""
    if (game := symbolic_game(card)) is None or (changed is None and state.frame is not None):
        return [] if state.frame is None else [state.frame]
    seen = np.array([state.observation, *([] if changed is None else [changed])])
    return list(sketch(seen[:, : OBSERVATION_SIZES[game]], game))


def examination_page(found: dict[str, Any], frames: Sequence[Sequence[np.ndarray]]) -> str:
    pictures = [list(map(picture_uri, own)) for own in frames]
    return render_page("report/examination.html.jinja", **found, pictures=pictures, as_it_is=AS_IT_IS)
