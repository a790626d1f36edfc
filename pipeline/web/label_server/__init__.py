"""`craftline serve`: the label server."""
