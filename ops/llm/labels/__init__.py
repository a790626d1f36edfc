"""Hidden states: when they are computed, by what, and their statistics."""
