"""Observations become prompts here: the text, and if wanted the frame, that a model reads."""
