"""The reward that a learner trains on, as it changes from pre-training to a learned one."""

from collections.abc import Mapping

import numpy as np

from ops.algorithms.rewards import GameReward
from ops.algorithms.train_state import as_arrays, from_arrays
from ops.randomness import generator_for
from ops.studies.preferences.episodes import EpisodeRecorder
from ops.studies.preferences.reward_model import Comparisons, RewardModel, offset_in
from ops.studies.preferences.settings import Feedback
from ops.studies.preferences.shaping import Discriminator, novelty


class PreferenceReward(GameReward):
    """Until the model's first fit, it is state entropy, or without pre-training there is none."""

    def __init__(
        self,
        settings: Feedback,
        recorder: EpisodeRecorder,
        model: RewardModel,
        discriminator: Discriminator | None,
        seed: int,
    ) -> None:
        self._settings, self._recorder, self._seed = settings, recorder, seed
        self.model, self.discriminator, self.is_fitted = model, discriminator, False
        self._states: list[np.ndarray] = []
        self._steps = 0

    def score(self, observations: np.ndarray, actions: np.ndarray, given: np.ndarray) -> np.ndarray | None:
        before, self._steps = self._steps, self._steps + len(given)
        if self.is_fitted:
            if discriminator := self.discriminator:
                if self._recorder.finished:
                    discriminator.consider(self._recorder.finished, self.model.rewards)
                steps = self._steps // discriminator.settings.period - before // discriminator.settings.period
                generator = generator_for("discriminator", self._seed, before)
                discriminator.learn((observations, actions), self._recorder.statistics(), steps, generator)
            return self.model.rewards(observations, actions)
        if not self._settings.pretraining_steps:
            return None
        earlier = np.concatenate([observations[:0], *self._states])
        self._states.append(observations)
        return novelty(observations, earlier, self._recorder.statistics()["std"], self._settings.neighbours)

    def shape(self, rewards: np.ndarray, observations: np.ndarray, actions: np.ndarray) -> np.ndarray:
        return (
            self.discriminator.mixed(rewards, observations, actions, is_centred=self._settings.centre_reward)
            if self.discriminator and self.is_fitted
            else rewards
        )

    def refitted(self, answered: Comparisons) -> None:
        if self._settings.centre_reward:
            self.model.centre_on(answered)
        self.is_fitted, self._states = True, []
        if self.discriminator:
            self.discriminator.consider(self._recorder.recent, self.model.rewards)

    def state_dict(self) -> dict[str, np.ndarray]:
        own = {"is_fitted": np.array(self.is_fitted), "scored_steps": np.array(self._steps)}
        own |= {"states": np.concatenate(self._states)} if self._states else {}
        own |= self.model.offset_arrays()
        return (
            own
            | as_arrays(self.model.members, "reward/")
            | (self.discriminator.state_dict() if self.discriminator else {})
        )

    def load_state_dict(self, arrays: Mapping[str, np.ndarray]) -> None:
        self.is_fitted = arrays["is_fitted"].item()
        self._steps = arrays["scored_steps"].item()
        self._states = [arrays["states"]] if "states" in arrays else []
        self.model.members = from_arrays(self.model.members, arrays, "reward/")
        self.model.offset = offset_in(arrays)
        if self.discriminator:
            self.discriminator.load_state_dict(arrays)
