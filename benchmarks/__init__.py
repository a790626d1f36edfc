"""Measurements for the docs. They are not part of the installed package."""
