"""The one planner, behind `run`, `status`, `backfill`, the schedule and the UI."""
