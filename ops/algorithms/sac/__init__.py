"""Soft actor-critic. Start from `sac.py`."""
