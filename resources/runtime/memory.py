"""Handing freed memory back to the system."""

import ctypes


def return_freed_memory() -> None:
    """glibc keeps what a thread has freed for that thread, so each model and compilation would add to the peak."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)
