"""In a `SteeredGame`, a policy plays one world step by step, and a person can change what it is asked at any moment.

It is the game behind `craftline steer`. An *instruction* reaches the policy through its template for play, and its
*labeller* turns that prompt into the vector, or *label*, that the policy reads.
"""

from collections import deque
from collections.abc import Sequence

import numpy as np

from ops.envs.loading import LoadedEnvironment
from ops.envs.worlds import JaxVectorEnv, StartedWorld
from ops.evaluation.agents import Guidance
from ops.evaluation.settings import STEERING
from ops.llm.text.prompting import Past
from ops.llm.text.steps import PlayedStep, PlayedSteps
from ops.policies.policy import Policy
from ops.policies.trained_labeller import TrainedLabeller
from ops.randomness import generator_for, key_for
from resources.errors import BadInput
from resources.store.trajectories import End, episode_end


class SteeredGame:
    """A `SteeredGame` has one world in play. Its labels are refreshed as in evaluation, and at each new instruction."""

    def __init__(
        self,
        env: LoadedEnvironment,
        policy: Policy,
        labeller: TrainedLabeller,
        guidance: Guidance | None,
        edits: Sequence[str],
    ) -> None:
        """Start the first world. Each new world gets the `edits`, such as `wood=3`."""
        assert policy.card.labeller
        self.env = env
        self.instruction = ""
        self.number = -1  # of the world in play
        self._policy = policy
        self._spec = policy.card.labeller
        self._labeller = labeller
        self._guidance = guidance
        self._edits = edits
        self.next_world()

    def next_world(self) -> None:
        """Leave the world in play, and start another under the same instruction."""
        self.number += 1
        key = key_for("steered world", self.number)
        self.world = JaxVectorEnv(self.env, [key])
        if self._edits:
            observation, state = self.env.edit(self.world.snapshot(0).state, self._edits, f"{STEERING}.start.edits")
            self.world = JaxVectorEnv(self.env, [key], {key.tobytes(): StartedWorld(observation, state, steps=0)})

        self.steps = 0
        self.earned = 0.0
        self.end: End | None = None
        self.last_step: PlayedStep | None = None
        self._generator = generator_for("steered actions", self.number)
        self._recent: deque[PlayedSteps] = deque(maxlen=self._spec.history)
        self._label: np.ndarray | None = None

    def ask(self, instruction: str) -> None:
        """Ask for something from the next step on. An empty instruction asks for nothing."""
        self.instruction = instruction
        self._label = None

    @property
    def hears_instructions(self) -> bool:
        """A policy hears instructions if its prompt changes with them."""
        observation = self.world.observations[0]
        return len({self._labeller.prompt(observation, instruction=text) for text in ("Go on.", "Stop.")}) > 1

    def step(self) -> None:
        """Have the policy take one action."""
        if self.end:
            raise BadInput("This game is over. Start a new one.")

        before = self.world.observations
        if self._label is None or self.steps % self._spec.every == 0:
            frame = self.world.frames()[0] if self._spec.reads_images else None
            self._label = self._labeller.label(before[0], self._past(), frame, instruction=self.instruction)
        logits = self._policy.logits(before, self._label[None])
        if self._guidance:
            logits = self._guidance.sharpen(self._policy, before, logits)
        actions = self._policy.select(logits, None if self._policy.card.is_greedy else [self._generator])

        after, rewards, [terminated], [truncated] = self.world.step(actions)
        played = PlayedSteps(self.env, before, actions, rewards, after)
        self._recent.append(played)
        self.last_step = PlayedStep(played, 0)
        self.steps += 1
        self.earned += float(rewards[0])
        if terminated or truncated:
            self.end = episode_end(terminated, truncated)

    def _past(self) -> Past | None:
        if not self._recent:
            return None
        return Past(
            observations=np.concatenate([played.before for played in self._recent]),
            actions=np.concatenate([played.actions for played in self._recent]),
            rewards=np.concatenate([played.rewards for played in self._recent]),
        )
