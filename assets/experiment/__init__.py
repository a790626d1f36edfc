"""The experiment file's schema, and reading it."""
