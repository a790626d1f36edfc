"""The report's files. It has no settings: its inputs decide what it says."""

PAGE, SUMMARY = "index.html", "summary.json"
