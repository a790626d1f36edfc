"""The planner turns an experiment into steps, for `run`, `status`, `backfill`, the schedule and the UI alike."""
