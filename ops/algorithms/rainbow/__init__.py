"""Rainbow. Start from `rainbow.py`."""
