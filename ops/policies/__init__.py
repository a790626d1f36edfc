"""One interface to every kind of checkpoint."""
