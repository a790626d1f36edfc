"""Showing results to people, in a page or in the terminal."""
