"""Asking a chat model, whatever its role: the player, the writer of skills, or the judge of preferences."""
