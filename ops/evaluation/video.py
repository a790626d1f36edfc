"""The `video` asset: one of evaluation's episodes as a GIF, with its value estimates and achievements."""

from collections.abc import Sequence
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from ops.evaluation.agents import PolicyAgent
from ops.evaluation.episodes import JaxSlots, Slots, play_worlds
from ops.evaluation.evaluation import load_agent
from ops.evaluation.settings import VIDEO, VideoRecipe
from ops.job import Job
from resources.store.manifest import Summary

# Drawing an episode as a GIF: the game on the left, and how it is going on the right.


HEIGHT, PANEL, MARGIN, LINE = 288, 230, 10, 15
CHART_HEIGHT = 44
STEP_MILLISECONDS, END_MILLISECONDS = 120, 2500
PALETTE_SAMPLES = 12
INK, FAINT, ACCENT = (29, 29, 31), (200, 200, 200), (0, 114, 178)


class Still(NamedTuple):
    picture: np.ndarray  # (H, W, 3) uint8
    action: str | None  # the one taken next
    earned: float
    achievements: tuple[str, ...]


def write_gif(path: Path, title: str, stills: Sequence[Still], values: np.ndarray | None, end: str) -> None:
    font = ImageFont.load_default(12)
    by_time = list(dict.fromkeys(name for still in stills for name in still.achievements))

    def frame(step: int) -> Image.Image:
        still = stills[step]
        zoom = -(-HEIGHT // len(still.picture))
        game = Image.fromarray(still.picture.repeat(zoom, axis=0).repeat(zoom, axis=1))
        image = Image.new("RGB", (game.width + PANEL, game.height), "white")
        image.paste(game)
        pen, left = ImageDraw.Draw(image), game.width + MARGIN
        pen.fontmode = "1"  # smoothed letters would need colours that the palette lacks
        lines = [title, f"step {step}: {still.action or end}", f"return {still.earned:.1f}"]
        lines += ["no value estimate" if values is None else f"value {values[step]:.2f}"]
        top = MARGIN + LINE * len(lines)
        if values is not None:
            _chart(pen, values, step, left, top + 3)
            top += CHART_HEIGHT + MARGIN
        room = (image.height - top) // LINE - 1
        names = [f"  {name.replace('_', ' ')}" for name in by_time if name in still.achievements]
        below = [f"achievements: {len(names)}", *names[-room:]] if by_time else []
        for start, texts in ((MARGIN, lines), (top, below)):
            for number, text in enumerate(texts):
                pen.text((left, start + number * LINE), text, INK, font)
        return image

    # With one palette, a GIF stores only what changes from frame to frame.
    samples = np.linspace(0, len(stills) - 1, PALETTE_SAMPLES, dtype=int)
    palette = Image.fromarray(np.vstack([np.asarray(frame(step)) for step in samples])).quantize(
        255, Image.Quantize.MAXCOVERAGE
    )
    write_frames(path, [frame(step).quantize(palette=palette, dither=Image.Dither.NONE) for step in range(len(stills))])


def write_frames(
    path: Path | BinaryIO, frames: Sequence[Image.Image], last_milliseconds: int = END_MILLISECONDS
) -> None:
    durations = [*[STEP_MILLISECONDS] * (len(frames) - 1), last_milliseconds]
    frames[0].save(path, "GIF", save_all=True, append_images=frames[1:], duration=durations, loop=0)


def _chart(pen: ImageDraw.ImageDraw, values: np.ndarray, step: int, left: int, top: int) -> None:
    across = np.linspace(left, left + PANEL - 2 * MARGIN, len(values))
    down = top + CHART_HEIGHT * (values.max() - values) / (np.ptp(values) or 1)
    points = list(zip(across.tolist(), down.tolist(), strict=True))
    pen.line(points, FAINT)
    pen.line(points[: step + 1], ACCENT, 2)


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
