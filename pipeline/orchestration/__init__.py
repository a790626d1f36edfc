"""Runs go through Dagster here: its job, assets, schedule and sensor, and the processes of its UI."""
