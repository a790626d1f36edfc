"""Checks before a run starts, and on each artifact before it is published."""
