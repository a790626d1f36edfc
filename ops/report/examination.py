"""`craftline examine` shows a policy's value and action probabilities on chosen states.

A policy has two inputs: the observation, and the label that its labeller makes from a prompt. An edit to a state is
tried in each of them alone and in both, which shows where the policy gets its information.

The *labeller* is a model, and the *label* is its hidden state after it reads a prompt about the state. A policy's
*card* says which game and labeller it was trained with. The `shuffled` arm has no prompt: its labels are drawn from a
*bank* of other episodes' labels, which its checkpoint keeps.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypedDict

import numpy as np

from ops.data.viewer.sketch import sketch
from ops.display.pages import picture_uri, render_page
from ops.envs.craftax.editing import edit_observation
from ops.envs.craftax.layout import layout_of
from ops.envs.settings import INSTRUCTION_GAMES, OBSERVATION_SIZES
from ops.llm.text.prompting import Past
from ops.policies.card import PolicyCard
from ops.policies.policy import Policy
from ops.policies.trained_labeller import TrainedLabeller
from resources.errors import BadInput

_AS_IT_IS = "as it is"  # the case in which nothing is edited


class ChosenState(NamedTuple):
    """A `ChosenState` is a step of an episode, or a row of a file, that the user asked about."""

    name: str  # such as "episode 0, step 12"
    observation: np.ndarray  # (size,)
    past: Past | None = None  # the episode's earlier steps
    frame: np.ndarray | None = None  # (H, W, 3), as the game drew it
    edited_observation: np.ndarray | None = None  # (size,), if the user asked for edits


class PolicyOutput(TypedDict):
    """A `PolicyOutput` is what the policy makes of one observation and one label."""

    value: float | None  # None for an imported policy
    probabilities: dict[str, float]  # by the action's name
    moved: float  # the total variation distance from the probabilities of the state as it is


class ExaminedState(TypedDict):
    """An `ExaminedState` is all that `examine` shows of one state."""

    state: str  # its name
    prompt: str | None  # None for a policy that reads no prompts
    edited_prompt: str | None  # None without edits, too
    written: str | None  # what a writer made of the prompt, which is then what the labeller read
    edited_written: str | None
    cases: dict[str, PolicyOutput]  # "as it is", and then by what was edited: "observation", "prompt" and "both"


class CaseSummary(TypedDict):
    """A `CaseSummary` sums up one case, such as an edited prompt, over all the states."""

    value: float | None  # the mean; None for an imported policy
    probabilities: dict[str, float]  # the means
    moved: float  # the mean
    most_moved: float  # in any one state
    changed_choices: int  # states whose likeliest action is not that of the state as it is


class Examination(TypedDict):
    """An `Examination` is the document that `craftline examine --json` prints, but for the path of the page."""

    checkpoint: str  # its name
    prompts_from: str | None  # the setting that has their template; None for a policy that reads no prompts
    shuffled_labels: int  # how many of its bank the `shuffled` arm's outputs are averaged over; 0 for any other
    edits: list[str]
    summary: dict[str, CaseSummary]  # by case
    states: list[ExaminedState]


def with_edits(states: Sequence[ChosenState], edits: Sequence[str], card: PolicyCard) -> list[ChosenState]:
    """Give each state an `edited_observation`, by edits such as "health=1". With no edits, they stay as they are."""
    if not edits:
        return list(states)
    game = _symbolic_game(card)
    if game is None:
        raise BadInput("--edit knows the names in Craftax's symbolic games only. Leave it out.", field="edit")
    if card.reads_live_labels and card.labeller and card.labeller.reads_images:
        raise BadInput("--edit can't draw the game's own frame for this labeller to read. Leave it out.", field="edit")
    return [
        state._replace(edited_observation=edit_observation(state.observation, edits, layout_of(game)))
        for state in states
    ]


def _symbolic_game(card: PolicyCard) -> str | None:
    """Return the symbolic Craftax game whose observations the policy's start with, or None for any other game."""
    name = card.env.name if card.env else ""
    game = INSTRUCTION_GAMES.get(name, name)
    return game if game in OBSERVATION_SIZES else None


def examine_state(
    policy: Policy,
    labeller: TrainedLabeller | None,
    bank: np.ndarray | None,
    state: ChosenState,
    action_names: Sequence[str],
) -> ExaminedState:
    """Run the policy on a state as it is, and with its edit in each of the policy's inputs.

    Each label is made for its own state, and not held from an earlier step. The `shuffled` arm has no `labeller`, but
    a (labels, width) `bank`, which no edit changes.
    """
    observation = state.observation
    edited_observation = state.edited_observation
    prompt = labeller.prompt(observation, state.past) if labeller else None
    label = labeller.label(observation, state.past, state.frame) if labeller else bank

    edited_prompt = None
    inputs_by_case = {_AS_IT_IS: (observation, label)}
    if edited_observation is not None:
        inputs_by_case["observation"] = (edited_observation, label)
        if labeller:
            edited_prompt = labeller.prompt(edited_observation, state.past)
            edited_label = labeller.label(edited_observation, state.past, state.frame)
            inputs_by_case["prompt"] = (observation, edited_label)
            inputs_by_case["both"] = (edited_observation, edited_label)

    cases = {case: _run_policy(policy, state.past, *inputs, action_names) for case, inputs in inputs_by_case.items()}
    unedited = cases[_AS_IT_IS]["probabilities"]
    for output in cases.values():
        changes = [abs(probability - unedited[action]) for action, probability in output["probabilities"].items()]
        output["moved"] = sum(changes) / 2
    return ExaminedState(
        state=state.name,
        prompt=prompt,
        edited_prompt=edited_prompt,
        written=labeller.written(prompt) if labeller and prompt else None,
        edited_written=labeller.written(edited_prompt) if labeller and edited_prompt else None,
        cases=cases,
    )


def _run_policy(
    policy: Policy, past: Past | None, observation: np.ndarray, label: np.ndarray | None, action_names: Sequence[str]
) -> PolicyOutput:
    """Run the policy on one observation, after the `past` if it has a memory. The caller fills in `moved`.

    `label` may be a whole bank of them, and the outputs are then the means.
    """
    earlier_observations = list(past.observations) if past and policy.card.memory else []
    labels = None if label is None else np.atleast_2d(label)
    count = 1 if labels is None else len(labels)
    observations = np.array([*earlier_observations, *[observation] * count])

    is_imported = policy.card.layout is not None
    value = None if is_imported else float(policy.values(observations, labels)[-count:].mean())
    probabilities = policy.probabilities(observations, labels)[-count:].mean(axis=0).tolist()
    return PolicyOutput(value=value, probabilities=dict(zip(action_names, probabilities, strict=True)), moved=0.0)


def summarise_states(states: Sequence[ExaminedState]) -> dict[str, CaseSummary]:
    """Sum up each case over the states, which all have the same cases."""
    action_names = list(states[0]["cases"][_AS_IT_IS]["probabilities"])
    unedited_choices = _probabilities_in(states, _AS_IT_IS).argmax(axis=1)

    summary = {}
    for case in states[0]["cases"]:
        outputs = [state["cases"][case] for state in states]
        values = [output["value"] for output in outputs if output["value"] is not None]
        moved = [output["moved"] for output in outputs]
        probabilities = _probabilities_in(states, case)
        summary[case] = CaseSummary(
            value=float(np.mean(values)) if values else None,
            probabilities=dict(zip(action_names, probabilities.mean(axis=0).tolist(), strict=True)),
            moved=float(np.mean(moved)),
            most_moved=max(moved),
            changed_choices=int(np.count_nonzero(probabilities.argmax(axis=1) != unedited_choices)),
        )
    return summary


def _probabilities_in(states: Sequence[ExaminedState], case: str) -> np.ndarray:
    """Return one case's (states, actions) probabilities."""
    return np.array([list(state["cases"][case]["probabilities"].values()) for state in states])


def examination_page(examination: Examination, states: Sequence[ChosenState], card: PolicyCard) -> str:
    """Render an examination as HTML, with pictures of the `states` that it is about."""
    pictures_by_state = []
    for state in states:
        pictures_by_state.append([picture_uri(frame) for frame in _frames_of(state, card)])
    return render_page(
        "report/examination.html.jinja", **examination, pictures_by_state=pictures_by_state, as_it_is=_AS_IT_IS
    )


def _frames_of(state: ChosenState, card: PolicyCard) -> list[np.ndarray]:
    """Return the state's frame, and that of its edit. There are none if it has no frame and can't be sketched.

    Beside an edited state, both are sketched from the observation, so that they differ in the edit alone.
    """
    if state.edited_observation is None and state.frame is not None:
        return [state.frame]
    game = _symbolic_game(card)
    if game is None:
        return []

    observations = [state.observation]
    if state.edited_observation is not None:
        observations.append(state.edited_observation)
    return list(sketch(np.array(observations)[:, : OBSERVATION_SIZES[game]], game))
