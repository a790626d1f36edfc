"""One method's whole training: its learner, its rounds of questions, and what is measured along the way."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import jax.numpy as jnp
import numpy as np

from ops.algorithms.host_envs import HostEnvs
from ops.algorithms.ppo.host_trainer import HostTrainer
from ops.algorithms.ppo.ppo import HostCollector, PpoUpdate
from ops.algorithms.ppo.rollout import Rollout
from ops.algorithms.rewards import GameReward
from ops.algorithms.sac import SacTrainer
from ops.algorithms.settings import UpdateSettings
from ops.algorithms.training import CurvePoint, Trainable, save_progress, snapshot_steps
from ops.envs.make import make_vector_env, seeds_for
from ops.envs.vector import ActionSpace, MakeEnvs, VectorEnv
from ops.evaluation.agents import PolicyAgent
from ops.evaluation.episodes import episodes_table, play_worlds
from ops.evaluation.settings import EvaluationSettings
from ops.job import Job
from ops.policies.card import PolicyCard
from ops.policies.flax_actor import FlaxActor, described
from ops.policies.loading import Reward
from ops.policies.policy import Policy
from ops.policies.vector_networks import NORMALISER, SacNetwork, VectorPolicy
from ops.randomness import generator_for, key_for
from ops.studies.preferences.episodes import EpisodeRecorder, SegmentReplayer, TrueRewards
from ops.studies.preferences.reward_model import RewardModel
from ops.studies.preferences.rewarder import Discriminator, PreferenceReward
from ops.studies.preferences.rounds import MEASURES, Rounds, Teacher
from ops.studies.preferences.settings import Feedback, PreferenceRecipe
from ops.studies.preferences.teachers import ModelTeacher, PersonTeacher, ScriptedTeacher, chat_for
from resources.errors import BadInput
from resources.home.inbox import Inbox

# The shared PPO, on whichever reward a method has.


class PreferencePpoTrainer(HostTrainer):
    def __init__(
        self, worlds: HostEnvs, network: VectorPolicy, settings: UpdateSettings, rewarder: GameReward, seed: int
    ) -> None:
        collector = HostCollector(worlds, network, settings.rollout_steps)
        super().__init__(collector, PpoUpdate(network, settings), worlds.batch, settings, seed)
        self.worlds, self._rewarder = worlds, rewarder
        self._squares = np.zeros(2)  # how many rewards, and the sum of their squares

    def prepare(self, rollout: Rollout) -> Rollout | None:
        parts = (rollout.observations, rollout.actions, rollout.rewards)
        observations, actions, given = (np.reshape(np.asarray(part), (-1, *part.shape[2:])) for part in parts)
        if (rewards := self._rewarder.score(observations, actions, given)) is None:
            return None
        rewards = self._rewarder.shape(rewards, observations, actions)
        self._squares = self._squares + np.array([rewards.size, np.square(rewards, dtype=float).sum()])
        # Values then stay near 1, the scale that PPO's clipping of them assumes.
        scale = max(1 - self.settings.gamma, 1e-3) / (np.sqrt(self._squares[1] / self._squares[0]) or 1)
        return rollout._replace(rewards=jnp.asarray(scale * rewards, jnp.float32).reshape(rollout.rewards.shape))

    def relabel(self, reward: Reward, *, is_first: bool) -> None:
        self._squares = np.zeros(2) if is_first else self._squares

    def state_dict(self) -> dict[str, np.ndarray]:
        return super().state_dict() | {"reward_squares": self._squares}

    def load_state_dict(self, arrays: Mapping[str, np.ndarray], curve: list[CurvePoint]) -> None:
        super().load_state_dict(arrays, curve)
        self._squares = arrays["reward_squares"]


CURVE_WORLDS = 2**40  # as an evaluation seed, apart from the final evaluation's


def require_suited(recipe: PreferenceRecipe, actions: ActionSpace, time_limit: int | None) -> None:
    if recipe.sac and not actions.bounds:
        problem = f"{recipe.arm} needs continuous actions, and {recipe.env.name} has discrete ones. Use a PPO method."
        raise BadInput(f"preferences.methods: {problem}", field="preferences.methods")
    if recipe.feedback and time_limit and recipe.feedback.segment_steps > time_limit:
        field = "preferences.segment_steps"
        raise BadInput(f"{field} is longer than an episode, which has {time_limit} steps. Lower it.", field=field)


class PreferenceTrainer(Trainable):
    def __init__(self, job: Job[PreferenceRecipe]) -> None:
        recipe, self._job = job.recipe, job
        self.settings, self._seed, feedback = recipe.ppo, recipe.training_seed, recipe.feedback
        envs = self._training_envs()
        self._truth = TrueRewards(recipe.ppo.num_envs)
        require_suited(recipe, envs.actions, envs.time_limit)
        kept = feedback.recent_episodes if feedback else 0
        self._recorder = EpisodeRecorder(envs, recipe.ppo.num_envs, kept, self._truth, reveals=feedback is None)
        self._worlds = worlds = HostEnvs(self._recorder, recipe.ppo.num_envs)
        self.rounds = self._rounds(feedback) if feedback else None
        self._due = feedback.rounds(recipe.ppo) if feedback else {}

        sizes = (envs.actions.count, recipe.width, recipe.depth)
        rewarder = self.rounds.reward if self.rounds else GameReward()
        self.learner: PreferencePpoTrainer | SacTrainer = (
            SacTrainer(worlds, SacNetwork(*sizes), recipe.ppo, recipe.sac, rewarder, self._seed)
            if recipe.sac
            else PreferencePpoTrainer(
                worlds, VectorPolicy(*sizes, bool(envs.actions.bounds)), recipe.ppo, rewarder, self._seed
            )
        )
        self.curve = self.learner.curve
        card = PolicyCard.of_network(
            recipe.arm, recipe.env, described(self.learner.network), worlds.observations[0].size
        )
        self.card = card.model_copy(
            update={"action_bounds": envs.actions.bounds, "snapshot_steps": snapshot_steps(recipe.ppo)}
        )

    def train_once(self) -> None:
        self._hold_round_if_due()
        if self.rounds and not self._has_rounds_left(self.rounds.asked):
            self.rounds.require_fit()
        learner, recorder = self.learner, self._recorder
        learner.train_once()
        params = learner.train_state.params | {NORMALISER: recorder.statistics()}
        self.train_state = learner.train_state = learner.train_state._replace(params=params)
        point, ended = self.curve[-1], recorder.finished
        point |= {"episodes": len(ended), "episode_return": _mean(list(map(self._truth.total, ended)))}
        point["eval/mean_reward"] = self._evaluate() if self._is_evaluation_due() else None
        if self.rounds:
            reward = self.rounds.reward
            learned = [reward.model.rewards(own.observations, own.actions).sum() for own in ended if reward.is_fitted]
            point |= {"pref/num_feed": self.rounds.labels, "pref/ep_pred_rew_mean": _mean(learned)}
            point |= {f"reward_model/{name}": None for name in MEASURES}
        ended.clear()

    def _hold_round_if_due(self) -> None:
        if not self.rounds or self._due.get(self.updates_done, 0) <= self.rounds.asked:
            return
        step = self.updates_done * self.settings.steps_per_update
        is_first = not self.rounds.reward.is_fitted
        if self.rounds.records and self.rounds.records[-1]["step"] == step:  # it was held just before a stop
            return
        save_progress(self._job, self)  # so that after a stop, the very same pairs come up
        if self.rounds.hold(step, self._due[self.updates_done]):
            self.learner.relabel(self.rounds.reward.model.rewards, is_first=is_first)
        self.curve[-1] |= {f"reward_model/{name}": self.rounds.records[-1][name] for name in MEASURES}
        save_progress(self._job, self)

    def _has_rounds_left(self, asked: int) -> bool:
        return any(update > self.updates_done and total > asked for update, total in self._due.items())

    def _is_evaluation_due(self) -> bool:
        per_update = self.settings.steps_per_update
        every = self._job.recipe.measuring.evaluate_every
        return self.updates_done * per_update % every < per_update or self.updates_done == self.settings.updates

    def _evaluate(self) -> float | None:
        policy = Policy(self.card, FlaxActor(self.learner.network, self.train_state.params))
        settings = EvaluationSettings(episodes=self._job.recipe.measuring.curve_episodes, seed=CURVE_WORLDS)
        rows = play_worlds(envs_of(self._job), PolicyAgent(policy, self._seed, is_greedy=True), settings)
        return _mean(episodes_table(rows)["return"].to_list())

    def _training_envs(self) -> VectorEnv:
        return envs_of(self._job)(seeds_for("training world", self._seed, range(self.settings.num_envs)))

    def _rounds(self, feedback: Feedback) -> Rounds:
        reward = self._taught_reward(feedback)
        teacher = self._teacher(feedback)
        return Rounds(feedback, self._recorder, reward, teacher, self._truth, self._seed)

    def _taught_reward(self, feedback: Feedback) -> PreferenceReward:
        actions = self._recorder.actions
        sizes = feedback.reward_model
        direct = self._job.recipe.direct
        choices = 0 if actions.bounds else actions.count
        example = self._worlds.observations[:1], actions.random(generator_for("example"), 1)
        model = RewardModel(sizes, choices, key_for("reward weights", self._seed), example)
        key = key_for("discriminator weights", self._seed)
        discriminator = Discriminator(direct, sizes, choices, key, example) if direct else None
        return PreferenceReward(feedback, self._recorder, model, discriminator, self._seed)

    def _teacher(self, feedback: Feedback) -> Teacher:
        job = self._job
        replayer = SegmentReplayer(
            lambda: HostEnvs(self._training_envs(), self.settings.num_envs), self._worlds.history
        )
        if judge := job.recipe.judge:
            return ModelTeacher(judge, job.recipe.env, chat_for(judge, job), replayer)
        if feedback.teacher == "person":
            return PersonTeacher(Inbox(job.store.inbox), job.fingerprint, replayer, job.checkpoints.stop_if_asked)
        return ScriptedTeacher(feedback, self._truth, self._recorder.recent)

    def state_dict(self) -> dict[str, np.ndarray]:
        taught = self.rounds.reward.state_dict() | self.rounds.state_dict() if self.rounds else {}
        return self.learner.state_dict() | taught

    def load_state_dict(self, arrays: Mapping[str, np.ndarray], curve: list[CurvePoint]) -> None:
        self.learner.load_state_dict(arrays, curve)
        self.curve = curve
        self._recorder.finished.clear()
        if self.rounds:
            self.rounds.reward.load_state_dict(arrays)
            self.rounds.load_state_dict(arrays)


def _mean(values: list[Any]) -> float | None:
    return float(np.mean(values)) if values else None


def envs_of(job: Job[Any]) -> MakeEnvs:
    return partial(make_vector_env, job.recipe.env, job.locations, device=job.execution.device)
