"""This process: its devices, memory, signals and progress bars."""
