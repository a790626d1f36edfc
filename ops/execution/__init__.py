"""The settings here say where and how fast the work runs. None of them is part of a fingerprint."""
