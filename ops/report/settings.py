"""These are the names of the report's files and verdicts, and its recipe. Its inputs decide nearly all that it says.

A *verdict* is the report's answer to whether a model's hidden states helped an agent. A *recipe* is the settings that
shape an asset's output. A *condition* is a change that trained policies meet only in evaluation, such as another game.
`craftline run --until-decided` grows a study in *stages*, until its verdict is definite.
"""

from typing import Annotated

from ops.settings import AddedLater, Settings

PAGE = "index.html"
SUMMARY = "summary.json"

GAIN = "gain"
LOSS = "loss"
NO_USEFUL_GAIN = "no useful gain"
NO_VERDICT = "no verdict"
NOT_MEASURABLE = "no measurable difference"
INCONCLUSIVE = "inconclusive"

DEFINITE = (GAIN, LOSS, NO_USEFUL_GAIN)
"""These verdicts settle the question, so `--until-decided` stops at them."""


class ReportRecipe(Settings):
    """The report's recipe holds those keys of `evaluation` that say how the verdict is reached."""

    verdict_under: Annotated[str | None, AddedLater(old_behaviour=None)] = None  # the name of a condition
    margin: Annotated[float | None, AddedLater(old_behaviour=None)] = None  # the smallest gain worth having
    stage: Annotated[int | None, AddedLater(old_behaviour=None)] = None  # of `--until-decided`

    def experiment_keys(self) -> dict[str, str]:
        """Return what an experiment file calls the keys that have other names here."""
        return {key: f"evaluation.{key}" for key in type(self).model_fields}
