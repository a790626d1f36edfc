"""The `PreferenceTrainer` runs one method's whole training: its learner, its rounds of questions, and its measures.

A *method* is a *learner*, PPO or SAC, on the game's *true* reward or on a learned one. In a *round*, a *teacher* says
which of two clips is better in each of several pairs, and the reward model is fitted again. The job's *recipe* holds
the method's settings, with its name as `arm`, and `feedback` only if it has a teacher. A *world* is one copy of the
game.
"""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ops.algorithms.host_envs import HostEnvs
from ops.algorithms.loop import CurvePoint
from ops.algorithms.ppo.host_trainer import HostTrainer
from ops.algorithms.ppo.ppo import HostCollector, PpoUpdate, Rollout
from ops.algorithms.rewards import GameReward
from ops.algorithms.sac import SacTrainer
from ops.algorithms.settings import UpdateSettings
from ops.algorithms.training import Trainable, save_progress, snapshot_steps
from ops.envs.make import make_vector_env, seeds_for
from ops.envs.vector import ActionSpace, MakeEnvs, VectorEnv
from ops.evaluation.agents import PolicyAgent
from ops.evaluation.episodes import episodes_table, play_worlds
from ops.evaluation.settings import EvaluationSettings
from ops.job import Job
from ops.policies.card import PolicyCard
from ops.policies.flax_actor import FlaxActor, describe_network
from ops.policies.loading import Reward
from ops.policies.policy import Policy
from ops.policies.vector_networks import NORMALISER, SacNetwork, VectorPolicy
from ops.randomness import generator_for, key_for
from ops.studies.preferences.episodes import ActedSteps, EpisodeRecorder, SegmentReplayer, TrueRewards
from ops.studies.preferences.results import FIT_MEASURES
from ops.studies.preferences.reward_model import RewardModel
from ops.studies.preferences.rewarder import Discriminator, PreferenceReward
from ops.studies.preferences.rounds import Rounds
from ops.studies.preferences.settings import Feedback, PreferenceRecipe
from ops.studies.preferences.teachers import ModelTeacher, PersonTeacher, ScriptedTeacher, Teacher, open_teacher_chat
from resources.errors import BadInput
from resources.home.inbox import Inbox

_CURVE_EVALUATION_SEED = 2**40  # so that the worlds along training are apart from the final evaluation's


def env_maker(job: Job[Any]) -> MakeEnvs:
    """Return a function that opens the recipe's game with flat observations, with a world for each seed."""
    return partial(make_vector_env, job.recipe.env, job.locations, device=job.execution.device)


def require_suitable_game(recipe: PreferenceRecipe, actions: ActionSpace, time_limit: int | None) -> None:
    """Refuse SAC on discrete actions, and segments that are longer than any episode."""
    if recipe.sac and not actions.bounds:
        problem = f"{recipe.arm} needs continuous actions, and {recipe.env.name} has discrete ones. Use a PPO method."
        raise BadInput(f"preferences.methods: {problem}", field="preferences.methods")
    if recipe.feedback and time_limit and recipe.feedback.segment_steps > time_limit:
        field = "preferences.segment_steps"
        raise BadInput(f"{field} is longer than an episode, which has {time_limit} steps. Lower it.", field=field)


class _PpoLearner(HostTrainer):
    """A `_PpoLearner` is the shared PPO, trained on whichever reward a method has."""

    def __init__(
        self, worlds: HostEnvs, network: VectorPolicy, settings: UpdateSettings, rewarder: GameReward, seed: int
    ) -> None:
        collector = HostCollector(worlds, network, settings.rollout_steps)
        super().__init__(collector, PpoUpdate(network, settings), worlds.batch, settings, seed)
        self.worlds = worlds
        self._rewarder = rewarder
        self._count_and_squares = np.zeros(2)  # how many rewards there have been, and the sum of their squares

    def prepare(self, rollout: Rollout) -> Rollout | None:
        """Return the rollout with the method's rewards in it, or None if there is no reward to learn from yet."""
        observations = _as_rows(rollout.observations)
        actions = _as_rows(rollout.actions)
        rewards = self._rewarder.score(observations, actions, _as_rows(rollout.rewards))
        if rewards is None:
            return None

        rewards = self._rescale(self._rewarder.add_shaping(rewards, observations, actions))
        return rollout._replace(rewards=jnp.asarray(rewards, jnp.float32).reshape(rollout.rewards.shape))

    def _rescale(self, rewards: np.ndarray) -> np.ndarray:
        """Scale rewards by all those so far, so that values stay near 1, as PPO's clipping of values assumes."""
        latest = np.array([rewards.size, np.square(rewards, dtype=float).sum()])
        self._count_and_squares = self._count_and_squares + latest
        count, squares = self._count_and_squares
        root_mean_square = np.sqrt(squares / count)

        scale = max(1 - self.settings.gamma, 1e-3)
        if root_mean_square:
            scale = scale / root_mean_square
        return scale * rewards

    def relabel(self, reward: Reward, *, is_first: bool) -> None:
        """Take note of a new fit. PPO keeps no old steps, so it only forgets the scale of pre-training's reward."""
        if is_first:
            self._count_and_squares = np.zeros(2)

    def state_dict(self) -> dict[str, np.ndarray]:
        """Return PPO's state and the rewards' scale, as arrays to save."""
        return super().state_dict() | {"reward_squares": self._count_and_squares}

    def load_state_dict(self, arrays: Mapping[str, np.ndarray], curve: list[CurvePoint]) -> None:
        """Restore what `state_dict` saved."""
        super().load_state_dict(arrays, curve)
        self._count_and_squares = arrays["reward_squares"]


def _as_rows(array: jax.Array) -> np.ndarray:
    """Turn a rollout's (steps, worlds, ...) array into a (steps * worlds, ...) one on the host."""
    return np.reshape(np.asarray(array), (-1, *array.shape[2:]))


class PreferenceTrainer(Trainable):
    """A `PreferenceTrainer` trains PPO or SAC, and holds the method's rounds of questions between its updates.

    A method on the true reward has no `rounds`. The curve always shows true returns, whatever the learner was paid.
    """

    def __init__(self, job: Job[PreferenceRecipe]) -> None:
        recipe = job.recipe
        feedback = recipe.feedback
        self._job = job
        self._seed = recipe.training_seed
        self.settings = recipe.ppo

        envs = self._open_training_envs()
        require_suitable_game(recipe, envs.actions, envs.time_limit)
        world_count = recipe.ppo.num_envs
        kept_episodes = feedback.recent_episodes if feedback else 0
        self._true_rewards = TrueRewards(world_count)
        self._recorder = EpisodeRecorder(
            envs, world_count, kept_episodes, self._true_rewards, reveals_rewards=feedback is None
        )
        self._worlds = HostEnvs(self._recorder, world_count)

        self.rounds = self._make_rounds(feedback) if feedback else None
        self._queries_due_by_update = feedback.round_schedule(recipe.ppo) if feedback else {}
        self._learner = self._make_learner(self.rounds.reward if self.rounds else GameReward())
        self.curve = self._learner.curve
        self.card = self._make_card()

    def train_once(self) -> None:
        """Hold a round if one is due, take one of the learner's updates, and complete its point on the curve."""
        if self.rounds:
            if self._is_round_due(self.rounds):
                self._hold_round(self.rounds)
            if not self._has_rounds_left(self.rounds):
                self.rounds.require_fit()

        self._learner.train_once()
        params = self._learner.train_state.params | {NORMALISER: self._recorder.statistics()}
        self._learner.train_state = self._learner.train_state._replace(params=params)
        self.train_state = self._learner.train_state

        self._complete_point(self.curve[-1])
        self._recorder.finished.clear()

    def state_dict(self) -> dict[str, np.ndarray]:
        """Return the state of the learner, the reward and the rounds, as arrays to save."""
        arrays = self._learner.state_dict()
        if self.rounds:
            arrays.update(self.rounds.reward.state_dict())
            arrays.update(self.rounds.state_dict())
        return arrays

    def load_state_dict(self, arrays: Mapping[str, np.ndarray], curve: list[CurvePoint]) -> None:
        """Restore what `state_dict` saved. The learner plays its actions again, which also refills the recorder."""
        self._learner.load_state_dict(arrays, curve)
        self.curve = curve
        self._recorder.finished.clear()
        if self.rounds:
            self.rounds.reward.load_state_dict(arrays)
            self.rounds.load_state_dict(arrays)

    @property
    def _steps_done(self) -> int:
        return self.updates_done * self.settings.steps_per_update

    def _is_round_due(self, rounds: Rounds) -> bool:
        if rounds.records and rounds.records[-1]["step"] == self._steps_done:
            return False  # it was held just before a stop
        return self._queries_due_by_update.get(self.updates_done, 0) > rounds.query_count

    def _has_rounds_left(self, rounds: Rounds) -> bool:
        return any(
            update > self.updates_done and total_queries > rounds.query_count
            for update, total_queries in self._queries_due_by_update.items()
        )

    def _hold_round(self, rounds: Rounds) -> None:
        was_fitted = rounds.reward.is_fitted
        save_progress(self._job, self)  # so that after a stop, the very same pairs come up

        record = rounds.hold(self._steps_done, self._queries_due_by_update[self.updates_done])
        if not record["problem"]:
            self._learner.relabel(rounds.reward.model.rewards, is_first=not was_fitted)
        for name in FIT_MEASURES:
            self.curve[-1][f"reward_model/{name}"] = record[name]
        save_progress(self._job, self)

    def _complete_point(self, point: CurvePoint) -> None:
        """Put the true returns of the episodes that have just ended, and the study's measures, in an update's point."""
        episodes = self._recorder.finished
        point["episodes"] = len(episodes)
        point["episode_return"] = _mean([self._true_rewards.episode_return(episode) for episode in episodes])
        point["eval/mean_reward"] = self._evaluate() if self._is_evaluation_due() else None
        if not self.rounds:
            return

        reward = self.rounds.reward
        learned_returns = []
        if reward.is_fitted:
            learned_returns = [reward.model.rewards(*episode.steps).sum() for episode in episodes]
        point["pref/num_feed"] = self.rounds.label_count
        point["pref/ep_pred_rew_mean"] = _mean(learned_returns)
        for name in FIT_MEASURES:
            point[f"reward_model/{name}"] = None  # a round that follows this update fills it in

    def _is_evaluation_due(self) -> bool:
        """Tell whether the last update passed a multiple of `evaluate_every`, or was the last of all."""
        steps_past_multiple = self._steps_done % self._job.recipe.measuring.evaluate_every
        return steps_past_multiple < self.settings.steps_per_update or self.updates_done == self.settings.updates

    def _evaluate(self) -> float | None:
        """Return the mean true return of a few greedy episodes."""
        policy = Policy(self.card, FlaxActor(self._learner.network, self.train_state.params))
        agent = PolicyAgent(policy, self._seed, is_greedy=True)
        settings = EvaluationSettings(episodes=self._job.recipe.measuring.curve_episodes, seed=_CURVE_EVALUATION_SEED)
        episodes = episodes_table(play_worlds(env_maker(self._job), agent, settings))
        return _mean(episodes["return"].to_list())

    def _open_training_envs(self) -> VectorEnv:
        make_envs = env_maker(self._job)
        return make_envs(seeds_for("training world", self._seed, range(self.settings.num_envs)))

    def _make_learner(self, rewarder: GameReward) -> _PpoLearner | SacTrainer:
        recipe = self._job.recipe
        actions = self._recorder.actions
        if recipe.sac:
            sac_network = SacNetwork(actions.count, recipe.width, recipe.depth)
            return SacTrainer(self._worlds, sac_network, recipe.ppo, recipe.sac, rewarder, self._seed)
        is_continuous = bool(actions.bounds)
        ppo_network = VectorPolicy(actions.count, recipe.width, recipe.depth, is_continuous)
        return _PpoLearner(self._worlds, ppo_network, recipe.ppo, rewarder, self._seed)

    def _make_card(self) -> PolicyCard:
        recipe = self._job.recipe
        observation_size = self._worlds.observations[0].size
        card = PolicyCard.of_network(recipe.arm, recipe.env, describe_network(self._learner.network), observation_size)
        bounds = self._recorder.actions.bounds
        return card.model_copy(update={"action_bounds": bounds, "snapshot_steps": snapshot_steps(recipe.ppo)})

    def _make_rounds(self, feedback: Feedback) -> Rounds:
        reward = self._make_reward(feedback)
        teacher = self._make_teacher(feedback)
        return Rounds(feedback, self._recorder, reward, teacher, self._true_rewards, self._seed)

    def _make_reward(self, feedback: Feedback) -> PreferenceReward:
        actions = self._recorder.actions
        action_choices = 0 if actions.bounds else actions.count
        example = ActedSteps(self._worlds.observations[:1], actions.sample(generator_for("example"), 1))
        model = RewardModel(feedback.reward_model, action_choices, key_for("reward weights", self._seed), example)

        discriminator = None
        direct = self._job.recipe.direct
        if direct:
            key = key_for("discriminator weights", self._seed)
            discriminator = Discriminator(direct, feedback.reward_model, action_choices, key, example)
        return PreferenceReward(feedback, self._recorder, model, discriminator, self._seed)

    def _make_teacher(self, feedback: Feedback) -> Teacher:
        def reopen_worlds() -> HostEnvs:
            return HostEnvs(self._open_training_envs(), self.settings.num_envs)

        job = self._job
        replayer = SegmentReplayer(reopen_worlds, self._worlds.history)
        if job.recipe.judge:
            return ModelTeacher(job.recipe.judge, job.recipe.env, open_teacher_chat(job.recipe.judge, job), replayer)
        if feedback.teacher == "person":
            return PersonTeacher(Inbox(job.store.inbox), job.fingerprint, replayer, job.checkpoints.stop_if_asked)
        return ScriptedTeacher(feedback, self._true_rewards, self._recorder.recent)


def _mean(values: Sequence[float]) -> float | None:
    return float(np.mean(values)) if values else None
