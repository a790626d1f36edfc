"""Shards of trajectories, and their returns."""
