"""Environments that the host steps: envpool, Gymnasium, and JAX ones behind the same protocol."""
