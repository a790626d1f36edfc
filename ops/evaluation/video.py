"""The `video` asset films one of evaluation's episodes as a GIF.

Each frame has the game on the left. A panel on the right has the step, the return, the value and the achievements.

The *job* holds the inputs, the output folder and the *recipe*, which is the settings that shape the output. It names
the *player* to film, and the *world*, which is a numbered start of the game. A *slot* is one of the environments that
evaluation steps side by side. A *label* is a vector that some policies read beside the observation.
"""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ops.envs.environment import Environment
from ops.envs.vector import MakeEnvs
from ops.evaluation.agents import PolicyAgent
from ops.evaluation.episodes import Agent, JaxSlots, Slots, play_worlds
from ops.evaluation.evaluation import load_env_and_agent
from ops.evaluation.settings import VIDEO, VideoRecipe
from ops.job import Job
from resources.store.manifest import Summary

# Sizes are in pixels.
_MIN_HEIGHT = 288
_PANEL_WIDTH = 230
_MARGIN = 10
_LINE_HEIGHT = 15
_CHART_HEIGHT = 44

_TEXT_COLOUR = (29, 29, 31)
_FUTURE_COLOUR = (200, 200, 200)  # of the chart's line, after the present step
_PAST_COLOUR = (0, 114, 178)

_STEP_MILLISECONDS = 120
_END_MILLISECONDS = 2500
_PALETTE_SAMPLES = 12  # frames that the colours are chosen from


class Still(NamedTuple):
    """A `Still` is what the video shows of one step."""

    picture: np.ndarray  # (H, W, 3) uint8
    action: str | None  # the one taken next, or None after the last step
    return_so_far: float
    achievements: tuple[str, ...]


def build(job: Job[VideoRecipe]) -> Summary:
    """Play the recipe's world as evaluation does, for at most `steps` steps, and write it as a GIF."""
    recipe = job.recipe
    env, agent = load_env_and_agent(job)
    max_steps = min(recipe.steps, recipe.evaluation.max_steps)
    settings = recipe.evaluation.model_copy(update={"max_steps": max_steps})

    recorder = _Recorder(env, agent)
    [episode] = play_worlds(env, agent, settings, [recipe.world], recorder.record)

    title = f"{recipe.player}, world {recipe.world}"
    write_gif(job.output / VIDEO, title, recorder.stills, recorder.value_estimates(), episode["end"])
    return {
        "world": episode["world"],
        "return": episode["return"],
        "length": episode["length"],
        "end": episode["end"],
        "player": recipe.player,
    }


class _Recorder:
    """A `_Recorder` watches the first slot, and keeps each step's still and the policy's inputs."""

    def __init__(self, env: Environment | MakeEnvs, agent: Agent) -> None:
        self.stills: list[Still] = []
        self._env = env
        self._agent = agent
        self._observations: list[np.ndarray] = []
        self._labels: list[np.ndarray] = []  # stays empty for an agent that reads none

    def record(self, slots: Slots, actions: np.ndarray | None) -> None:
        """Keep the present step. `actions` is None after the last."""
        still = Still(
            picture=slots.envs.pictures(np.zeros(1, int))[0],
            action=None if actions is None else self._action_name(actions[0]),
            return_so_far=float(slots.returns[0]),
            achievements=tuple(slots.envs.achievements(0)) if isinstance(slots, JaxSlots) else (),
        )
        self.stills.append(still)
        self._observations.append(slots.observations[0].copy())
        if isinstance(self._agent, PolicyAgent) and self._agent.labels is not None:
            self._labels.append(self._agent.labels[0])

    def value_estimates(self) -> np.ndarray | None:
        """Return the critic's value at each step, as (steps,). Only a policy that was trained here has one."""
        if not isinstance(self._agent, PolicyAgent) or self._agent.policy.card.layout:  # an import has a `layout`
            return None
        labels = np.stack(self._labels) if self._labels else None
        return self._agent.policy.values(np.stack(self._observations), labels)

    def _action_name(self, action: np.ndarray) -> str:
        if callable(self._env):  # only a JAX game names its actions
            return np.array2string(action, precision=1, threshold=3, edgeitems=1)
        return self._env.spec.names_of_actions[action]


def write_gif(path: Path, title: str, stills: Sequence[Still], values: np.ndarray | None, end: str) -> None:
    """Draw an episode and write it as a GIF. `values` has one for each still, and `end` says how it ended."""
    painter = _FramePainter(title, stills, values, end)

    # With one palette, a GIF stores only what changes from frame to frame.
    sampled_steps = np.linspace(0, len(stills) - 1, _PALETTE_SAMPLES, dtype=int)
    samples = np.vstack([np.asarray(painter.draw(step)) for step in sampled_steps])
    palette = Image.fromarray(samples).quantize(255, Image.Quantize.MAXCOVERAGE)

    frames = [painter.draw(step).quantize(palette=palette, dither=Image.Dither.NONE) for step in range(len(stills))]
    write_frames(path, frames)


def write_frames(
    path: Path | BinaryIO, frames: Sequence[Image.Image], last_milliseconds: int = _END_MILLISECONDS
) -> None:
    """Write images as a looping GIF, which rests on the last one for `last_milliseconds`."""
    durations = [_STEP_MILLISECONDS] * len(frames)
    durations[-1] = last_milliseconds
    frames[0].save(path, "GIF", save_all=True, append_images=frames[1:], duration=durations, loop=0)


class _FramePainter:
    """A `_FramePainter` draws any step of one episode: the game, and the panel beside it."""

    def __init__(self, title: str, stills: Sequence[Still], values: np.ndarray | None, end: str) -> None:
        self._title = title
        self._stills = stills
        self._values = values
        self._end = end
        self._font = ImageFont.load_default(12)
        self._achievements_in_order = list(dict.fromkeys(name for still in stills for name in still.achievements))

    def draw(self, step: int) -> Image.Image:
        """Return the frame of one step."""
        still = self._stills[step]
        zoom = math.ceil(_MIN_HEIGHT / len(still.picture))
        game = Image.fromarray(still.picture.repeat(zoom, axis=0).repeat(zoom, axis=1))
        image = Image.new("RGB", (game.width + _PANEL_WIDTH, game.height), "white")
        image.paste(game)

        pen = ImageDraw.Draw(image)
        pen.fontmode = "1"  # smoothed letters would need colours that the palette lacks
        left = game.width + _MARGIN

        heading = self._heading_lines(step)
        top = _MARGIN + _LINE_HEIGHT * len(heading)
        if self._values is not None:
            _draw_value_chart(pen, self._values, step, left, top + 3)
            top += _CHART_HEIGHT + _MARGIN
        self._write(pen, heading, left, _MARGIN)

        lines_left = (image.height - top) // _LINE_HEIGHT
        self._write(pen, self._achievement_lines(still, lines_left), left, top)
        return image

    def _heading_lines(self, step: int) -> list[str]:
        still = self._stills[step]
        value = "no value estimate" if self._values is None else f"value {self._values[step]:.2f}"
        return [self._title, f"step {step}: {still.action or self._end}", f"return {still.return_so_far:.1f}", value]

    def _achievement_lines(self, still: Still, line_count: int) -> list[str]:
        """Count the achievements so far, and list as many of the latest as fit. An episode with none has no lines."""
        if not self._achievements_in_order:
            return []
        names = [f"  {name.replace('_', ' ')}" for name in self._achievements_in_order if name in still.achievements]
        room_for_names = line_count - 1
        return [f"achievements: {len(names)}", *names[-room_for_names:]]

    def _write(self, pen: ImageDraw.ImageDraw, lines: Sequence[str], left: int, top: int) -> None:
        for number, line in enumerate(lines):
            pen.text((left, top + number * _LINE_HEIGHT), line, _TEXT_COLOUR, self._font)


def _draw_value_chart(pen: ImageDraw.ImageDraw, values: np.ndarray, step: int, left: int, top: int) -> None:
    """Draw the whole episode's values as a faint line, and those up to `step` as a bold one."""
    value_range = np.ptp(values) or 1
    xs = np.linspace(left, left + _PANEL_WIDTH - 2 * _MARGIN, len(values))
    ys = top + _CHART_HEIGHT * (values.max() - values) / value_range
    points = list(zip(xs.tolist(), ys.tolist(), strict=True))
    pen.line(points, _FUTURE_COLOUR)
    pen.line(points[: step + 1], _PAST_COLOUR, 2)
