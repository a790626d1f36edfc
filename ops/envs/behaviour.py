"""Whether a game still behaves as it did. A fingerprint can't see a library, a variable or every file that it reads.

Two things tell. A sample of random play, which manifests keep, covers whatever was made from the game. Stored
episodes also cover the states that only a trained agent reaches.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any

import jax
import numpy as np

from ops.envs.hosting import hosting_games
from ops.envs.instances import blaming_the_game
from ops.envs.loading import Timed, load_environment
from ops.envs.make import make_vector_env
from ops.envs.played import PlayedGame
from ops.envs.vector import VectorEnv
from ops.envs.worlds import JaxVectorEnv, SeededJaxVectorEnv
from ops.randomness import evenly_spaced, generator_for
from resources.errors import BadInput
from resources.plugins import Locations
from resources.store.manifest import GameSample
from resources.store.trajectories import Episode, PackedEpisode, Trajectories, ending

WORLDS = 8  # of a sample and of a replay, so that both use one compiled shape
SAMPLE_STEPS = 50
SAMPLE_FRAME_SIZE = 32

# Other hardware rounds otherwise, and a chaotic game makes more of that at each step. These are relative errors.
ROUNDING = 1e-5
ROUNDING_GROWTH = 100
DIVERGED = 1e-3


def sample_of(game: PlayedGame, locations: Locations) -> GameSample:
    """Play a few fixed worlds at random, and sum up what they showed and paid.

    Manifests hold the result. So a change to how it is made needs a new `PlayedGame.key`.
    """
    with _on_the_cpu(), blaming_the_game("in random play"), hosting_games():
        return _play_at_random(_open_worlds(game, locations))


def _open_worlds(game: PlayedGame, locations: Locations) -> VectorEnv:
    seeds = range(WORLDS)
    if game.form == "worlds":
        return SeededJaxVectorEnv(load_environment(game.env, locations), seeds, game.env.time_limit, None)
    return make_vector_env(game.env, locations, seeds, frame_size=SAMPLE_FRAME_SIZE if game.form == "frames" else None)


def _on_the_cpu() -> Any:
    """A sample is compared across machines, and a GPU's rounding is far from a CPU's."""
    platforms = jax.config.values["jax_platforms"]
    return jax.default_device("cpu") if not platforms or "cpu" in platforms else nullcontext()


def _play_at_random(envs: VectorEnv) -> GameSample:
    generator, playing = generator_for("game sample"), np.arange(WORLDS)
    observations = envs.reset(playing).reshape(WORLDS, -1)
    column_weights = generator.standard_normal(observations.shape[1])
    seen, paid = np.zeros((2, WORLDS, SAMPLE_STEPS + 1))
    seen[:, 0] = observations @ column_weights
    ends = np.zeros(WORLDS, int)
    for step in range(1, SAMPLE_STEPS + 1):
        stepped = envs.step(envs.actions.random(generator, WORLDS)[playing], playing)
        seen[playing, step] = stepped.observations.reshape(len(playing), -1) @ column_weights
        paid[playing, step] = stepped.rewards
        ends[playing[stepped.terminated]] = step
        ends[playing[stepped.truncated]] = -step
        playing = playing[~stepped.ended]
        if not len(playing):
            break
    step_weights = generator_for("game sample weights").uniform(1, 2, SAMPLE_STEPS + 1)
    # An infinity can't go into a manifest. The checks on what is built refuse it.
    seen, paid = (np.nan_to_num(values, posinf=0, neginf=0) for values in (seen, paid))
    return GameSample(
        observations=(seen @ step_weights).tolist(), rewards=(paid @ step_weights).tolist(), ends=ends.tolist()
    )


def episodes_to_replay(shard: Trajectories) -> list[Episode]:
    """Choose a few of a shard's episodes, from its worst to its best. Imported ones have no key, and so none."""
    played = shard.index.filter(shard.index["key"].is_not_null()).sort("return", "episode", descending=True)
    if played.is_empty():
        return []
    numbers = played["episode"].gather(evenly_spaced(len(played), WORLDS))
    return [episode for number in numbers for episode in shard.episodes(range(number, number + 1))]


def difference_in_replay(env: Timed, episodes: Sequence[Episode]) -> str | None:
    """Play at most `WORLDS` stored episodes again, and put into words the first thing that differs."""
    if not episodes:
        return None
    if episodes[0].observations[0].size != env.spec.observation_size:
        return f"it showed {episodes[0].observations[0].size} values, and now shows {env.spec.observation_size}"
    worlds = _worlds_of(env, episodes)
    replays = {slot: _Replay(episode, env.spec.is_bytes) for slot, episode in enumerate(episodes)}
    observations, step = worlds.observations, 0
    while replays:
        for slot, replay in list(replays.items()):
            if not replay.shows(step, observations[slot]):
                return f"after {step} steps of a stored episode, it now shows something else"
            if replay.has_diverged or step == len(replay.episode):
                del replays[slot]
        actions = np.zeros(WORLDS, np.int32)
        for slot, replay in replays.items():
            actions[slot] = replay.episode.actions[step]
        observations, rewards, terminated, truncated = worlds.step(actions)
        step += 1
        for slot, replay in replays.items():
            difference = replay.difference_in_outcome(step, rewards[slot], ending(terminated[slot], truncated[slot]))
            if difference:
                return f"at step {step} of a stored episode, {difference}"
    return None


def require_repeatable(env: Timed, played: Sequence[PackedEpisode]) -> None:
    """Refuse a game in which the seeds and actions of episodes that were just played don't give them again."""
    codec = env.spec.codec
    episodes = []
    for episode in played:
        fields = dict(vars(episode))
        fields["observations"] = codec.unpack(episode.observations)
        episodes.append(Episode(**fields))
    if difference := difference_in_replay(env, episodes):
        raise BadInput(
            f"env.name: one seed gave two different episodes: {difference}. Draw all its randomness from "
            "self.np_random, and keep all of an episode's state in self.",
            field="env.name",
        )


def require_scenes_from_observations(env: Timed, episodes: Sequence[Episode]) -> None:
    """Refuse a Gymnasium game whose `describe` method reads its state at any step of these episodes."""
    if env.hosted and env.describes_itself and episodes:
        seeds = np.asarray(_worlds_of(env, episodes).batch.states.world.seed).tolist()
        actions = [episode.actions.tolist() for episode in episodes]
        env.hosted.require_scenes_from_observations(zip(seeds, actions, strict=False))


def _worlds_of(env: Timed, episodes: Sequence[Episode]) -> JaxVectorEnv:
    keys = [episode.key for episode in episodes if episode.key is not None]
    return JaxVectorEnv(env, [keys[slot % len(keys)] for slot in range(WORLDS)])


class _Replay:
    """One stored episode, beside its replay. Rounding starts tiny and grows, while a change to the game is a jump."""

    def __init__(self, episode: Episode, is_bytes: bool) -> None:
        self.episode = episode
        self._one_level = 1.5 / 255 if is_bytes else 0.0  # rounding can tip a pixel over to the next
        self._drift = 0.0

    @property
    def has_diverged(self) -> bool:
        return self._drift > DIVERGED

    def shows(self, step: int, observation: np.ndarray) -> bool:
        stored = self.episode.observations[step].ravel()
        error = max(float(np.abs(observation - stored).max()) - self._one_level, 0) / max(np.abs(stored).max(), 1)
        is_rounding = error <= self._allowed_error
        self._drift = max(self._drift, error)
        return bool(is_rounding)

    def difference_in_outcome(self, step: int, reward: float, end: str) -> str | None:
        stored_reward = self.episode.rewards[step - 1]
        if not np.isclose(reward, stored_reward, rtol=self._allowed_error, atol=self._allowed_error):
            return f"it paid {stored_reward:.6g}, and now pays {reward:.6g}"
        stored_end = self.episode.end if step == len(self.episode) else "cut"
        if end != stored_end:
            words = {"cut": "not over", "terminated": "terminated", "truncated": "truncated"}
            return f"it was {words[stored_end]}, and now is {words[end]}"
        return None

    @property
    def _allowed_error(self) -> float:
        return max(ROUNDING, ROUNDING_GROWTH * self._drift)
