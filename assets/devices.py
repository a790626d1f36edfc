"""A step's use of the machine's devices is settled here, whichever process builds it.

A *step* builds one partition of an asset. It *trains* if that asset is a checkpoint.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from assets.planner.plan import Step
from assets.registry import KINDS
from ops.envs.settings import CRAFTAX_GAMES
from ops.execution.settings import ExecutionSettings
from ops.llm.loading import unload_model
from ops.settings import flatten
from resources.runtime.hardware import visible_gpus

# Training is long if it has more steps than these. No preset that is sized for a CPU does.
_MOST_GAME_STEPS = 10_000_000
_MOST_GAME_STEPS_FROM_FRAMES = 250_000
_MOST_AWR_STEPS = 5_000

# A skill has PPO's settings too, but its own number of steps, so that key comes first.
_GAME_STEP_KEYS = ("skills.steps_per_skill", "online.total_steps", "ppo.total_steps")
_GAMES_OF_FRAMES = [name for name, game in CRAFTAX_GAMES.items() if game.symbolic != name]


@contextmanager
def using_devices(step: Step, execution: ExecutionSettings) -> Iterator[None]:
    """Prepare the devices for a step that is built in the block.

    A step that trains finds no model in memory, and leaves none there. It loads any that it needs.
    """
    keep_off_unwanted_gpus(execution)
    refuse_long_training_on_cpu(step, execution)
    if not KINDS[step.asset].is_checkpoint:
        yield
        return

    unload_model()
    try:
        yield
    finally:
        unload_model()


def keep_off_unwanted_gpus(execution: ExecutionSettings) -> None:
    """If the CPU is asked for beside a GPU, keep JAX to it. Call this before loading a game or importing an op."""
    if execution.device == "cpu" and visible_gpus():
        from resources.jax_runtime import prepare_jax  # JAX is slow to import

        prepare_jax("cpu")


def refuse_long_training_on_cpu(step: Step, execution: ExecutionSettings) -> None:
    """Raise `BadInput` if `auto` would leave long training to the CPU, on a machine that has a GPU."""
    if execution.device != "auto" or not KINDS[step.asset].is_checkpoint:
        return
    settings = flatten(step.settings)

    awr_steps = settings.get("awr.steps", 0)
    if awr_steps > _MOST_AWR_STEPS:
        from resources.runtime import devices  # torch is slow to import

        devices.refuse_unused_gpu(f"the {awr_steps:,} steps of {step.name}")

    game_steps = next((settings[key] for key in _GAME_STEP_KEYS if key in settings), 0)
    is_from_frames = step.asset == "clip_policy" or settings.get("env.name") in _GAMES_OF_FRAMES
    most_game_steps = _MOST_GAME_STEPS_FROM_FRAMES if is_from_frames else _MOST_GAME_STEPS
    if game_steps > most_game_steps:
        from resources import jax_runtime

        jax_runtime.refuse_unused_gpu(f"the {game_steps:,} steps of {step.name}")
