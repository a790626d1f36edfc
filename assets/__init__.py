"""Dagster's view of the graph: assets, checks and their metadata."""
