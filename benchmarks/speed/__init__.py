"""Each stage beside the usual way of doing it. `make bench` runs them."""
