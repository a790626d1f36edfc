"""The computations, as plain typed functions and classes."""
