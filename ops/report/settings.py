"""The report's files. It has no settings of its own: its inputs decide what it says."""

from ops.settings import Settings

PAGE, SUMMARY = "index.html", "summary.json"


class ReportRecipe(Settings):
    pass
