"""`craftline serve`: the hidden-state server."""
