"""The arms of the comparison, each declared once: its second input, what that is made from, and what it rules out."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated

from pydantic import AfterValidator

from ops.llm.labels.settings import VLLM_BACKENDS, LabellerSettings, LabellerSpec
from ops.settings import AUTO, AnyCase, nearest


class SecondInput(Enum):
    """What a network is given beside the observation, in training and in evaluation alike."""

    NONE = auto()
    ZEROS = auto()
    LABELS = auto()  # of the scene: stored in training, and made live in play
    SHUFFLED = auto()  # labels of other training episodes, from a bank that the checkpoint keeps
    TEACHER = auto()  # the action probabilities of PPO's final policy, of which the checkpoint keeps a copy


@dataclass(frozen=True)
class LabelSource:
    """One way to turn prompts into labels, with the two assets that hold them."""

    states: str
    stats: str
    description: str
    labeller: Callable[[LabellerSpec, int], LabellerSpec]  # from the experiment's, and a seed for random weights
    runs_model: bool = True
    is_possible: Callable[[LabellerSettings], bool] = lambda labeller: True


@dataclass(frozen=True)
class Control:
    """What beating an arm rules out, in the report's words."""

    question: str
    explanation: str  # of a difference from the baseline, if this arm is not beaten
    is_decisive: bool = False  # a gain needs one such arm


@dataclass(frozen=True)
class Arm:
    name: str
    description: str  # what its agent is given
    colour: str  # in plots; colour-blind readers can tell these apart
    second_input: SecondInput = SecondInput.NONE
    labels: LabelSource | None = None
    control: Control | None = None
    is_weighted: bool = True  # by advantage
    is_default: bool = True

    @property
    def live_labels(self) -> LabelSource | None:
        return self.labels if self.second_input is SecondInput.LABELS else None

    def is_possible(self, labeller: LabellerSettings) -> bool:
        return self.labels is None or self.labels.is_possible(labeller)


MODEL = LabelSource("hidden_states", "hidden_stats", "The model's hidden state", lambda spec, _: spec)
UNTRAINED = LabelSource(
    "untrained_states",
    "untrained_stats",
    "The hidden state of the same model with random weights",
    LabellerSpec.untrained,
    is_possible=lambda labeller: labeller.backend in ("transformers", *VLLM_BACKENDS),
)
LEXICAL = LabelSource(
    "lexical_states",
    "lexical_stats",
    "A hash of the words, or a random projection of the frame,",
    lambda spec, _: spec.lexical(),
    runs_model=False,
)
LABEL_SOURCES = (MODEL, UNTRAINED, LEXICAL)

BASELINE = Arm(
    "baseline",
    "the game's observation alone",
    "#0072b2",
    control=Control("Is it better than no model at all?", "the model may add nothing"),
)
REAL = Arm("real", "the model's reading of the scene", "#d55e00", SecondInput.LABELS, MODEL)
ORACLE = Arm("oracle", "the final PPO agent's action probabilities", "#44aa99", SecondInput.TEACHER, is_default=False)
_ARMS = (
    BASELINE,
    REAL,
    Arm(
        "zero",
        "zeros in place of the model's reading",
        "#009e73",
        SecondInput.ZEROS,
        control=Control("Is it more than a larger network?", "the larger network may explain the difference"),
    ),
    Arm(
        "shuffled",
        "the model's readings of other games",
        "#cc79a7",
        SecondInput.SHUFFLED,
        MODEL,
        Control("Is it more than noise?", "noise on a second input may explain the difference"),
    ),
    Arm(
        "lexical",
        "a code for the scene's words or pixels, made with no model",
        "#56b4e9",
        SecondInput.LABELS,
        LEXICAL,
        Control(
            "Is it more than the words themselves?",
            "the words alone, or holding them as a memory, may explain the difference",
            is_decisive=True,
        ),
    ),
    Arm(
        "untrained",
        "the reading of the same model with random weights",
        "#882255",
        SecondInput.LABELS,
        UNTRAINED,
        Control(
            "Did the model's training matter?",
            "the model's architecture, and not its training, may explain the difference",
            is_decisive=True,
        ),
    ),
    Arm("bc", "the observation alone, and copies every action alike", "#e69f00", is_weighted=False, is_default=False),
    ORACLE,
)

ARMS = {arm.name: arm for arm in _ARMS}
CONTROLS = {arm.name: arm.control for arm in _ARMS if arm.control}

ONLINE = "online_"
"""With an arm, it names a player."""


def arm_of(player: str) -> str:
    return player.removeprefix(ONLINE)


def labels_of(player: str) -> LabelSource | None:
    """Those that it is trained with. A player that is no arm has none."""
    return arm.labels if (arm := ARMS.get(arm_of(player))) else None


def live_labels_of(player: str) -> LabelSource | None:
    return arm.live_labels if (arm := ARMS.get(arm_of(player))) else None


def default_arms(labeller: LabellerSettings) -> tuple[str, ...]:
    """A machine that asks a server for its labels may have no room for a model's twin."""
    arms = (arm for arm in _ARMS if arm.is_default and arm.is_possible(labeller))
    return tuple(arm.name for arm in arms if labeller.is_in_process or arm.labels is not UNTRAINED)


def expand_auto(arms: Iterable[str], labeller: LabellerSettings) -> tuple[str, ...]:
    return tuple(dict.fromkeys(name for arm in arms for name in (default_arms(labeller) if arm == AUTO else [arm])))


def restore_auto(arms: tuple[str, ...], labeller: LabellerSettings) -> tuple[str, ...]:
    """The reverse, for settings that are about to get another labeller."""
    usual = default_arms(labeller)
    return (AUTO, *arms[len(usual) :]) if arms[: len(usual)] == usual else arms


def _known(name: str) -> str:
    if name not in (choices := (*ARMS, AUTO)):
        raise ValueError(f"must be one of {', '.join(choices)}. Did you mean {nearest(name, choices)}?")
    return name


ArmName = Annotated[str, AnyCase, AfterValidator(_known)]


def player_of(partition: str | None) -> str:
    """`real/0` is the player `real`, trained with seed 0."""
    return str(partition).partition("/")[0]


def seed_of(partition: str | None) -> int:
    return int(str(partition).rpartition("/")[2])
