"""The report's files, verdicts and settings. Its inputs decide nearly all that it says."""

from typing import Annotated

from ops.settings import AddedLater, Settings

PAGE, SUMMARY = "index.html", "summary.json"

GAIN, LOSS, NO_USEFUL_GAIN = "gain", "loss", "no useful gain"
NO_VERDICT, NOT_MEASURABLE, INCONCLUSIVE = "no verdict", "no measurable difference", "inconclusive"
DEFINITE = (GAIN, LOSS, NO_USEFUL_GAIN)


class ReportRecipe(Settings):
    """The keys of `evaluation` that say how the verdict is reached."""

    verdict_under: Annotated[str | None, AddedLater(old_behaviour=None)] = None
    margin: Annotated[float | None, AddedLater(old_behaviour=None)] = None
    stage: Annotated[int | None, AddedLater(old_behaviour=None)] = None
