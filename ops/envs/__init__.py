"""Environments: the protocol, the two Craftax games, and ways to run many worlds at once."""
