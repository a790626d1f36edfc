"""Dagster's definitions, job, schedule and sensor."""
