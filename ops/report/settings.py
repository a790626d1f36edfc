"""The report's files and settings. Its inputs decide nearly all that it says."""

from typing import Annotated

from ops.settings import AddedLater, Settings

PAGE, SUMMARY = "index.html", "summary.json"


class ReportRecipe(Settings):
    verdict_under: Annotated[str | None, AddedLater(old_behaviour=None)] = None
