"""The agents that the evaluation loop plays: a policy with its labels, a language model, or a plain function."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from ops.evaluation.episodes import Agent, JaxSlots, Row, Slots
from ops.evaluation.feeds import Feed, LabelRequest, LiveFeed
from ops.evaluation.settings import UNSEEN_TEXTS
from ops.llm.player.language_agent import LanguageModelPolicy
from ops.llm.text.prompting import Past
from ops.policies.policy import Policy
from ops.randomness import sample_actions


@dataclass
class ReactiveAgent(Agent):
    """It needs only the observations, and a stream of noise for each."""

    choose: Callable[[np.ndarray, list[np.random.Generator]], np.ndarray]
    seed: int = 0

    def act(self, slots: Slots) -> np.ndarray:
        return self.choose(slots.observations, slots.generators)


def random_agent(action_count: int, seed: int) -> Agent:
    return ReactiveAgent(lambda seen, generators: sample_actions(np.zeros((len(seen), action_count)), generators), seed)


class PolicyAgent(Agent):
    """Labels are refreshed and held as in training."""

    def __init__(self, policy: Policy, seed: int, *, is_greedy: bool, feed: Feed | None = None) -> None:
        self.policy, self.seed, self._is_greedy, self.feed = policy, seed, is_greedy, feed
        self.period = feed.every if feed else 1
        self.labels: np.ndarray | None = None
        self._recent: deque[Past] = deque(maxlen=feed.history if feed else 0)  # each across all slots

    def with_feed(self, feed: Feed) -> "PolicyAgent":
        return PolicyAgent(self.policy, self.seed, is_greedy=self._is_greedy, feed=feed)

    def act(self, slots: Slots) -> np.ndarray:
        if not slots.steps.any():
            self._acting = self.policy.start(len(slots.steps))
        self._acting.forget(slots.steps == 0)
        if self.feed and slots.are_at_multiple_of(self.period):
            fresh = self.feed.labels(self._request(slots))
            self.labels = np.zeros((len(slots.steps), fresh.shape[1]), np.float32)
            self.labels[slots.playing] = fresh
        logits = self._acting.logits(slots.observations, self.labels)
        return self.policy.select(logits, None if self._is_greedy else slots.generators)

    def observe(self, slots: Slots, before: np.ndarray, actions: np.ndarray) -> bool:
        self._recent.append(Past(before, actions, slots.rewards))
        return False

    def notes(self, slots: Slots, slot: int) -> Row:
        if isinstance(self.feed, LiveFeed) and self.feed.unseen_texts:
            return {UNSEEN_TEXTS: self.feed.unseen_texts.take(int(slots.worlds[slot]))}
        return {}

    def _request(self, slots: Slots) -> LabelRequest:
        assert isinstance(slots, JaxSlots)
        playing, recent = np.flatnonzero(slots.playing), list(self._recent)
        steps, pasts = slots.steps[playing].tolist(), []
        for slot, step in zip(playing, steps, strict=True):
            own = recent[max(len(recent) - step, 0) :]  # what came before is another episode's
            seen, actions, rewards = (np.array([past[part][slot] for past in own]) for part in range(3))
            pasts.append(Past(seen.astype(np.float32).reshape(-1, slots.observations.shape[1]), actions, rewards))
        worlds, observations = slots.worlds[playing].tolist(), slots.observations[playing]
        return LabelRequest(worlds, steps, observations, pasts, lambda: slots.envs.frames()[playing])


@dataclass
class LanguageModelAgent(Agent):
    player: LanguageModelPolicy

    def act(self, slots: Slots) -> np.ndarray:
        assert isinstance(slots, JaxSlots)
        return self.player.choose(slots.envs, slots.playing)

    def notes(self, slots: Slots, slot: int) -> Row:
        assert isinstance(slots, JaxSlots)
        _, replies, actions, are_legal = zip(*self.player.take_turns(slots.envs.keys[slot]), strict=True)
        return {"illegal_replies": are_legal.count(False), "actions": list(actions), "replies": list(replies)}
