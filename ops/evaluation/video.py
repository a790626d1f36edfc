"""The `video` asset: one of evaluation's episodes as a GIF, with its value estimates and achievements."""

import itertools
from typing import NamedTuple

import numpy as np

from ops.envs.loading import load_environment
from ops.envs.worlds import Worlds
from ops.evaluation.episodes import Player, play
from ops.evaluation.evaluation import player_for
from ops.evaluation.film import Still, write_gif
from ops.evaluation.settings import VIDEO, VideoRecipe
from ops.job import Job
from resources.store.manifest import Summary


class _Seen(NamedTuple):
    still: Still
    observation: np.ndarray
    label: np.ndarray | None


def build(job: Job[VideoRecipe]) -> Summary:
    recipe = job.recipe
    seen: list[_Seen] = []
    env = load_environment(recipe.env, job.locations, job.execution.device)
    settings = recipe.evaluation.model_copy(update={"max_steps": min(recipe.steps, recipe.evaluation.max_steps)})

    def watch(worlds: Worlds, labels: np.ndarray | None, actions: np.ndarray | None) -> None:
        still = Still(
            picture=worlds.picture(0),
            action=None if actions is None else env.spec.names_of_actions[actions[0]],
            earned=seen[-1].still.earned + float(worlds.rewards[0]) if seen else 0,
            achievements=tuple(itertools.compress(env.spec.achievements, worlds.achieved()[0])),
        )
        seen.append(_Seen(still, worlds.observations[0].copy(), None if labels is None else labels[0]))

    player = player_for(job, env, -1)
    [row] = play(env, player, settings, [recipe.world], watch)
    stills, observations, labels = zip(*seen, strict=True)
    values = None
    if isinstance(player, Player) and player.policy and not player.policy.card.layout:
        values = player.policy.values(np.stack(observations), None if labels[0] is None else np.stack(labels))
    write_gif(job.output / VIDEO, f"{recipe.player}, world {recipe.world}", stills, values, row["end"])
    return {key: row[key] for key in ("world", "return", "length", "end")} | {"player": recipe.player}
