"""Experiments, variants and checkpoints, side by side."""
