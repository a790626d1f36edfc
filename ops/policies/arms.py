"""An *arm* is one agent in the comparison. Arms differ in what their network gets beside the observation.

Each is declared once, here: its second input, what that is made from, and what beating it rules out. A *label* is a
vector for one moment of a game, such as a model's hidden state. A *player* is an arm's name, with `online_` in front
if PPO trained it, or the name of any other agent that is evaluated.

The study asks whether a model's labels help an agent. The arm `real` gets them, and a *control* is an arm that it must
beat, to rule out another cause of a gain. The *labeller* is that model, with its settings.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from enum import Enum, auto
from typing import Annotated

from pydantic import AfterValidator

from ops.llm.labels.settings import VLLM_BACKENDS, LabellerSettings, LabellerSpec
from ops.settings import AUTO, AnyCase, closest_match


class SecondInput(Enum):
    """A `SecondInput` says what a network is given beside the observation, in training and in evaluation alike."""

    NONE = auto()
    ZEROS = auto()
    LABELS = auto()  # of the scene: stored in training, and made live in play
    SHUFFLED = auto()  # labels of other training episodes, from a bank that the checkpoint keeps
    TEACHER = auto()  # the action probabilities of PPO's final policy, of which the checkpoint keeps a copy


@dataclass(frozen=True)
class LabelSource:
    """A `LabelSource` is one way to turn prompts into labels, with the two assets that hold them."""

    states: str  # the asset that has the labels
    stats: str  # the asset that has their mean and spread
    description: str
    labeller: Callable[[LabellerSpec, int], LabellerSpec]  # from the experiment's, and a seed for random weights
    runs_model: bool = True
    is_possible: Callable[[LabellerSettings], bool] = lambda labeller: True  # with this back end


@dataclass(frozen=True)
class Control:
    """A `Control` says what beating an arm rules out, in the report's words."""

    question: str
    explanation: str  # of a difference from the baseline, if this arm is not beaten
    is_decisive: bool = False  # a gain needs one such arm


@dataclass(frozen=True)
class Arm:
    """An `Arm` says how one agent of the comparison is trained, and how the report shows it."""

    name: str
    description: str  # what its agent is given
    colour: str  # in plots; colour-blind readers can tell these apart
    second_input: SecondInput = SecondInput.NONE
    labels: LabelSource | None = None  # what its second input is made from
    control: Control | None = None  # if `real` has to beat it
    is_weighted: bool = True  # by advantage. Otherwise it is behaviour cloning
    is_default: bool = True  # whether `auto` includes it

    @property
    def live_labels(self) -> LabelSource | None:
        """An arm has live labels if they must be made for each scene as it plays."""
        return self.labels if self.second_input is SecondInput.LABELS else None

    def is_possible(self, labeller: LabellerSettings) -> bool:
        """Say whether this labeller's back end can make the labels that the arm needs."""
        return self.labels is None or self.labels.is_possible(labeller)


def _can_randomise_weights(labeller: LabellerSettings) -> bool:
    return labeller.backend in ("transformers", *VLLM_BACKENDS)


MODEL = LabelSource(
    states="hidden_states",
    stats="hidden_stats",
    description="The model's hidden state",
    labeller=lambda spec, seed: spec,
)
UNTRAINED = LabelSource(
    states="untrained_states",
    stats="untrained_stats",
    description="The hidden state of the same model with random weights",
    labeller=LabellerSpec.untrained,
    is_possible=_can_randomise_weights,
)
LEXICAL = LabelSource(
    states="lexical_states",
    stats="lexical_stats",
    description="A hash of the words, or a random projection of the frame,",
    labeller=lambda spec, seed: spec.lexical(),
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
"""A player whose name is this and then an arm's was trained with PPO."""


def player_of(partition: str | None) -> str:
    """Return the player of a partition: `real/0` is the player `real`, trained with seed 0."""
    return str(partition).partition("/")[0]


def seed_of(partition: str | None) -> int:
    """Return the training seed of a partition such as `real/0`."""
    return int(str(partition).rpartition("/")[2])


def arm_of(player: str) -> str:
    """Return a player's name without `online_`, which is its arm's name if it has an arm."""
    return player.removeprefix(ONLINE)


def labels_of(player: str) -> LabelSource | None:
    """Return the source of the labels that a player is trained with. A player that is no arm has none."""
    arm = ARMS.get(arm_of(player))
    return arm.labels if arm else None


def live_labels_of(player: str) -> LabelSource | None:
    """Return the source of the labels that must be made as a player plays, if it needs any."""
    arm = ARMS.get(arm_of(player))
    return arm.live_labels if arm else None


def default_arms(labeller: LabellerSettings) -> tuple[str, ...]:
    """Return the names of the arms that `auto` stands for with this labeller."""
    names = []
    for arm in _ARMS:
        # A machine that asks a server for its labels may have no room for the model's untrained twin.
        may_lack_room = arm.labels is UNTRAINED and not labeller.is_in_process
        if arm.is_default and arm.is_possible(labeller) and not may_lack_room:
            names.append(arm.name)
    return tuple(names)


def expand_auto(arms: Iterable[str], labeller: LabellerSettings) -> tuple[str, ...]:
    """Replace `auto` with the default arms, and drop any name that then comes twice."""
    names: list[str] = []
    for arm in arms:
        if arm == AUTO:
            names.extend(default_arms(labeller))
        else:
            names.append(arm)
    return tuple(dict.fromkeys(names))


def restore_auto(arms: tuple[str, ...], labeller: LabellerSettings) -> tuple[str, ...]:
    """Put `auto` back if the arms start with the default ones, for settings that are about to get another labeller."""
    defaults = default_arms(labeller)
    if arms[: len(defaults)] != defaults:
        return arms
    return (AUTO, *arms[len(defaults) :])


def _require_known_arm(name: str) -> str:
    choices = (*ARMS, AUTO)
    if name not in choices:
        raise ValueError(f"must be one of {', '.join(choices)}. Did you mean {closest_match(name, choices)}?")
    return name


ArmName = Annotated[str, AnyCase, AfterValidator(_require_known_arm)]
"""A setting of this type is an arm's name or `auto`, in any case."""
