"""The `video` asset: one of evaluation's episodes as a GIF, with its value estimates and achievements."""

from typing import NamedTuple

import numpy as np

from ops.evaluation.agents import PolicyAgent
from ops.evaluation.episodes import JaxSlots, Slots, play_worlds
from ops.evaluation.evaluation import load_agent
from ops.evaluation.film import Still, write_gif
from ops.evaluation.settings import VIDEO, VideoRecipe
from ops.job import Job
from resources.store.manifest import Summary


class _Seen(NamedTuple):
    still: Still
    observation: np.ndarray
    label: np.ndarray | None


def build(job: Job[VideoRecipe]) -> Summary:
    recipe, seen = job.recipe, list[_Seen]()
    env, agent = load_agent(job)
    settings = recipe.evaluation.model_copy(update={"max_steps": min(recipe.steps, recipe.evaluation.max_steps)})

    def name_of(action: np.ndarray) -> str:
        return (
            np.array2string(action, precision=1, threshold=3, edgeitems=1)
            if callable(env)
            else env.spec.names_of_actions[action]
        )

    def watch(slots: Slots, actions: np.ndarray | None) -> None:
        still = Still(
            picture=slots.envs.pictures(np.zeros(1, int))[0],
            action=None if actions is None else name_of(actions[0]),
            earned=float(slots.returns[0]),
            achievements=tuple(slots.envs.achievements(0)) if isinstance(slots, JaxSlots) else (),
        )
        labels = agent.labels if isinstance(agent, PolicyAgent) else None
        seen.append(_Seen(still, slots.observations[0].copy(), None if labels is None else labels[0]))

    [row] = play_worlds(env, agent, settings, [recipe.world], watch)
    stills, observations, labels = zip(*seen, strict=True)
    values = None
    if isinstance(agent, PolicyAgent) and not agent.policy.card.layout:
        values = agent.policy.values(np.stack(observations), None if labels[0] is None else np.stack(labels))
    write_gif(job.output / VIDEO, f"{recipe.player}, world {recipe.world}", stills, values, row["end"])
    return {key: row[key] for key in ("world", "return", "length", "end")} | {"player": recipe.player}
