"""Bundles: one result with all that made it, as a file for another home."""
