"""Playing a game again shows whether it still behaves as it did.

A fingerprint can't see a library, an environment variable or every file that a game reads. So there are two other
tests. A sample of random play, which manifests keep, covers whatever was made from the game. Replays of stored
episodes also cover the states that only a trained agent reaches.

A *fingerprint* is the hash of the settings and inputs that decides whether a stored result is reused, and a *manifest*
is that result's record. A *world* is one copy of the game, in a numbered *slot*. A *shard* is one piece of the dataset,
and a *scene* is what a prompt is told about an observation.
"""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

import jax
import numpy as np

from ops.envs.hosting import hosting_games
from ops.envs.instances import blaming_the_game
from ops.envs.loading import LoadedEnvironment, load_environment
from ops.envs.make import make_vector_env
from ops.envs.played import PlayedGame
from ops.envs.vector import VectorEnv
from ops.envs.worlds import JaxVectorEnv, SeededJaxVectorEnv
from ops.randomness import evenly_spaced, generator_for
from resources.errors import BadInput
from resources.plugins import Locations
from resources.store.manifest import GameSample
from resources.store.trajectories import Episode, PackedEpisode, Trajectories, episode_end

REPLAY_WORLDS = 8  # in a sample and in a replay, so that both use one compiled shape
_SAMPLE_STEPS = 50
_SAMPLE_FRAME_SIZE = 32

# Other hardware rounds otherwise, and a chaotic game makes more of that at each step. These are relative errors.
_ROUNDING_ERROR = 1e-5  # is always allowed
_ROUNDING_GROWTH = 100  # times the largest error so far is allowed too
_DIVERGED_ERROR = 1e-3  # ends a replay, since its later steps would tell nothing

_END_IN_WORDS = {"cut": "not over", "terminated": "terminated", "truncated": "truncated"}


def sample_game(game: PlayedGame, locations: Locations) -> GameSample:
    """Play a few fixed worlds at random, and sum up what they showed and paid.

    Manifests hold the result. So a change to how it is made needs a new `PlayedGame.key`.
    """
    with _on_the_cpu(), blaming_the_game("in random play"), hosting_games():
        return _play_at_random(_open_sample_worlds(game, locations))


def _on_the_cpu() -> AbstractContextManager[object]:
    """Have JAX use the CPU if it may, since samples are compared across machines and a GPU rounds very differently."""
    platforms = jax.config.values["jax_platforms"]
    if platforms and "cpu" not in platforms:
        return nullcontext()
    return jax.default_device("cpu")


def _open_sample_worlds(game: PlayedGame, locations: Locations) -> VectorEnv:
    seeds = range(REPLAY_WORLDS)
    if game.form == "worlds":
        env = load_environment(game.env, locations)
        return SeededJaxVectorEnv(env, seeds, game.env.time_limit, frame_size=None)

    frame_size = _SAMPLE_FRAME_SIZE if game.form == "frames" else None
    return make_vector_env(game.env, locations, seeds, frame_size=frame_size)


def _play_at_random(envs: VectorEnv) -> GameSample:
    """Play one episode's first steps in each world, and reduce its observations and its rewards to a number each."""
    generator = generator_for("game sample")
    playing = np.arange(REPLAY_WORLDS)  # the slots whose episodes have not ended
    first_observations = envs.reset(playing).reshape(REPLAY_WORLDS, -1)
    column_weights = generator.standard_normal(first_observations.shape[1])

    observation_sums = np.zeros((REPLAY_WORLDS, _SAMPLE_STEPS + 1))
    observation_sums[:, 0] = first_observations @ column_weights
    rewards = np.zeros((REPLAY_WORLDS, _SAMPLE_STEPS + 1))
    ends = np.zeros(REPLAY_WORLDS, int)  # the step of a termination, or minus the step of a truncation

    for step in range(1, _SAMPLE_STEPS + 1):
        actions = envs.actions.sample(generator, REPLAY_WORLDS)
        stepped = envs.step(actions[playing], playing)
        observation_sums[playing, step] = stepped.observations.reshape(len(playing), -1) @ column_weights
        rewards[playing, step] = stepped.rewards
        ends[playing[stepped.terminated]] = step
        ends[playing[stepped.truncated]] = -step

        playing = playing[~stepped.ended]
        if len(playing) == 0:
            break

    return GameSample(
        observations=_sum_over_steps(observation_sums), rewards=_sum_over_steps(rewards), ends=ends.tolist()
    )


def _sum_over_steps(values: np.ndarray) -> list[float]:
    """Reduce (worlds, steps) values to a sum for each world, weighted so that the order of the steps counts."""
    step_weights = generator_for("game sample weights").uniform(1, 2, _SAMPLE_STEPS + 1)
    # An infinity can't go into a manifest. The checks on what is built refuse it.
    finite_values = np.nan_to_num(values, posinf=0, neginf=0)
    return (finite_values @ step_weights).tolist()


def episodes_to_replay(shard: Trajectories) -> list[Episode]:
    """Choose a few of a shard's episodes, from its best to its worst. Imported ones have no key, and are left out."""
    replayable = shard.index.filter(shard.index["key"].is_not_null())
    if replayable.is_empty():
        return []

    best_first = replayable.sort("return", "episode", descending=True)
    episodes: list[Episode] = []
    for number in best_first["episode"].gather(evenly_spaced(len(best_first), REPLAY_WORLDS)):
        episodes.extend(shard.episodes(range(number, number + 1)))
    return episodes


def difference_in_replay(env: LoadedEnvironment, episodes: Sequence[Episode]) -> str | None:
    """Replay at most `REPLAY_WORLDS` stored episodes, and put into words the first thing that differs, if any."""
    if not episodes:
        return None
    stored_size = episodes[0].observations[0].size
    if stored_size != env.spec.observation_size:
        return f"it showed {stored_size} values, and now shows {env.spec.observation_size}"

    worlds = _start_worlds_of(env, episodes)
    replays = {slot: _Replay(episode, env.spec.is_bytes) for slot, episode in enumerate(episodes)}
    observations = worlds.observations
    step = 0
    while replays:
        actions = np.zeros(REPLAY_WORLDS, np.int32)
        for slot, replay in list(replays.items()):
            if not replay.compare_observation(step, observations[slot]):
                return f"after {step} steps of a stored episode, it now shows something else"
            if replay.has_diverged or step == len(replay.episode):
                del replays[slot]
            else:
                actions[slot] = replay.episode.actions[step]

        observations, rewards, terminated, truncated = worlds.step(actions)
        step += 1

        for slot, replay in replays.items():
            difference = replay.difference_in_outcome(
                step, rewards[slot], episode_end(terminated[slot], truncated[slot])
            )
            if difference:
                return f"at step {step} of a stored episode, {difference}"
    return None


def require_repeatable(env: LoadedEnvironment, played: Sequence[PackedEpisode]) -> None:
    """Refuse a game in which the seeds and actions of episodes that were just played don't give them again."""
    episodes = []
    for packed_episode in played:
        fields = dict(vars(packed_episode))
        fields["observations"] = env.spec.codec.unpack(packed_episode.observations)
        episodes.append(Episode(**fields))

    difference = difference_in_replay(env, episodes)
    if difference:
        raise BadInput(
            f"env.name: one seed gave two different episodes: {difference}. Draw all its randomness from "
            "self.np_random, and keep all of an episode's state in self.",
            field="env.name",
        )


def require_scenes_from_observations(env: LoadedEnvironment, episodes: Sequence[Episode]) -> None:
    """Refuse a Gymnasium game whose `describe` method reads its state at any step of these episodes."""
    if env.gymnasium_game is None or not env.describes_itself or not episodes:
        return

    worlds = _start_worlds_of(env, episodes)
    seeds = np.asarray(worlds.batch.states.world.seed).tolist()  # one for each slot, so maybe more than the episodes
    actions = [episode.actions.tolist() for episode in episodes]
    env.gymnasium_game.require_scenes_from_observations(zip(seeds, actions, strict=False))


def _start_worlds_of(env: LoadedEnvironment, episodes: Sequence[Episode]) -> JaxVectorEnv:
    """Start each episode's world in a slot of its own, and fill the rest of the `REPLAY_WORLDS` slots with repeats."""
    keys = [episode.key for episode in episodes if episode.key is not None]
    return JaxVectorEnv(env, [keys[slot % len(keys)] for slot in range(REPLAY_WORLDS)])


class _Replay:
    """A `_Replay` compares one stored episode with what the game does now.

    It tells rounding from a change to the game by how errors appear: rounding starts tiny and grows, and a change is
    a jump.
    """

    def __init__(self, episode: Episode, is_bytes: bool) -> None:
        self.episode = episode
        self._pixel_slack = 1.5 / 255 if is_bytes else 0.0  # rounding can tip a pixel over to the next level
        self._largest_error = 0.0

    @property
    def has_diverged(self) -> bool:
        """A replay has diverged once its rounding errors are too large to tell from a change."""
        return self._largest_error > _DIVERGED_ERROR

    def compare_observation(self, step: int, observation: np.ndarray) -> bool:
        """Return whether an observation is the stored one but for rounding, and remember its error."""
        stored = self.episode.observations[step].ravel()
        absolute_error = max(float(np.abs(observation - stored).max()) - self._pixel_slack, 0)
        error = absolute_error / max(np.abs(stored).max(), 1)

        is_rounding = bool(error <= self._allowed_error)
        self._largest_error = max(self._largest_error, error)
        return is_rounding

    def difference_in_outcome(self, step: int, reward: float, end: str) -> str | None:
        """Put into words how the reward or the ending of a step, counted from 1, differs from the stored one."""
        stored_reward = self.episode.rewards[step - 1]
        if not np.isclose(reward, stored_reward, rtol=self._allowed_error, atol=self._allowed_error):
            return f"it paid {stored_reward:.6g}, and now pays {reward:.6g}"

        stored_end = self.episode.end if step == len(self.episode) else "cut"
        if end != stored_end:
            return f"it was {_END_IN_WORDS[stored_end]}, and now is {_END_IN_WORDS[end]}"
        return None

    @property
    def _allowed_error(self) -> float:
        return max(_ROUNDING_ERROR, _ROUNDING_GROWTH * self._largest_error)
