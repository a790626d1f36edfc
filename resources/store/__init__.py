"""Immutable, checksummed artifacts, and the file formats inside them."""
