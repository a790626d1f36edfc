"""Ops are the computations that build artifacts, written as plain typed functions and classes."""
